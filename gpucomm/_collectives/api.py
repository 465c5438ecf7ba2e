"""The Python names that the layers above import from this folder."""

from gpucomm._collectives.duplicating import (
    attach_when_made,
    await_earlier_collectives,
    await_idups,
    must_hold_back,
    start_held_barrier,
)
from gpucomm._collectives.execute import start_broadcast
from gpucomm._collectives.local import reduce_on_device
from gpucomm._collectives.planning import ROLES

__all__ = [
    "ROLES",
    "attach_when_made",
    "await_earlier_collectives",
    "await_idups",
    "must_hold_back",
    "reduce_on_device",
    "start_broadcast",
    "start_held_barrier",
]
