"""``gpucomm doctor``."""
