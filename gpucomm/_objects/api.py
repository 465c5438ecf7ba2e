"""The Python names that the layers above import from this folder."""

from gpucomm._objects import collectives, messages, reductions
from gpucomm._objects.collectives import ObjectCollective
from gpucomm._objects.reductions import Combiner, fold, running_totals

__all__ = [
    "Combiner",
    "ObjectCollective",
    "collectives",
    "fold",
    "messages",
    "reductions",
    "running_totals",
]
