"""The frameworks that are installed, and their allocators. None is imported: that takes seconds."""

import importlib.metadata
import os
import re
from typing import NamedTuple

_TORCH_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


class Choice(NamedTuple):
    """An allocator that is used when a variable matches a pattern."""

    framework: str
    variable: str
    pattern: str
    allocator: str
    is_exportable: bool


# For each: the names of its distributions, and its default allocator.
_FRAMEWORKS = {
    "CuPy": (r"cupy(-cuda\w+)?", "a pool on cudaMalloc"),
    "PyTorch": (r"torch", "a pool on cudaMalloc"),
    "JAX": (r"jax", "a pool on VMM"),
    "Numba": (r"numba([-_]cuda)?", "cudaMalloc"),
}
# The first that matches counts.
CHOICES = [
    *(
        Choice("PyTorch", name, r"backend\s*:\s*cudaMallocAsync", "cudaMallocAsync", False)
        for name in _TORCH_VARIABLES
    ),
    Choice("PyTorch", "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC", r"^0$", "", False),
    *(
        Choice("PyTorch", name, r"expandable_segments\s*:\s*True", "expandable segments", True)
        for name in _TORCH_VARIABLES
    ),
    Choice("JAX", "XLA_PYTHON_CLIENT_ALLOCATOR", r"cuda_async", "cudaMallocAsync", False),
    Choice("JAX", "XLA_PYTHON_CLIENT_ALLOCATOR", r"platform", "one allocation each", True),
]


def allocator_settings() -> dict[str, str]:
    return {it.variable: os.environ[it.variable] for it in CHOICES if it.variable in os.environ}


def installed() -> dict[str, dict[str, object]]:
    """The allocator is the environment's. A program can choose another in its code."""
    last_first = list(importlib.metadata.distributions())[::-1]  # the first on the path is imported
    versions = {each.name: each.version for each in last_first}
    found: dict[str, dict[str, object]] = {}
    for framework, (names, default) in _FRAMEWORKS.items():
        chosen = [
            it
            for it in CHOICES
            if it.framework == framework
            and re.search(it.pattern, os.environ.get(it.variable, ""), re.IGNORECASE)
        ]
        packages = {name: it for name, it in versions.items() if re.fullmatch(names, name or "")}
        if packages:
            found[framework] = {
                "versions": packages,
                "allocator": next((it.allocator for it in chosen if it.allocator), default),
                "is_exportable": all(it.is_exportable for it in chosen),
            }
    return found
