"""The Python names that the layers above import from this folder."""

from gpucomm._p2p.comm_view import (
    BUFFERED_MODE,
    STANDARD_MODE,
    SYNCHRONOUS_MODE,
    CommView,
    Match,
    receive_out_of_band,
    send_out_of_band,
)
from gpucomm._p2p.out_of_band import has_room_for_snapshots
from gpucomm._p2p.state import CommState, finalize, open_states, state_by_identity

__all__ = [
    "BUFFERED_MODE",
    "STANDARD_MODE",
    "SYNCHRONOUS_MODE",
    "CommState",
    "CommView",
    "Match",
    "finalize",
    "has_room_for_snapshots",
    "open_states",
    "receive_out_of_band",
    "send_out_of_band",
    "state_by_identity",
]
