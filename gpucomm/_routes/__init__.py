"""The ways that a large message's bytes can take, one file each."""
