"""Direct collectives: on a node, each rank's kernel reads and writes the others' buffers."""
