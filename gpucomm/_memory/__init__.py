"""Memory that gpucomm keeps: pools, IPC handles, and mappings of peers' allocations."""
