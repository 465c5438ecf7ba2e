"""The Python names that the layers above import from this folder."""

from gpucomm._collectives.duplicating import (
    attach_when_made,
    await_earlier_collectives,
    await_idups,
    must_hold_back,
    start_held_barrier,
)
from gpucomm._collectives.execute import start_broadcast

__all__ = [
    "attach_when_made",
    "await_earlier_collectives",
    "await_idups",
    "must_hold_back",
    "start_broadcast",
    "start_held_barrier",
]
