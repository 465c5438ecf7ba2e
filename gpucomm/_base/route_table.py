"""The routes. The settings, the statistics, the peers' masks and the doctor all read this table.

A route for large messages is a row here, and a module of its name in `_routes/`.
"""

import enum
from typing import NamedTuple


class Reach(enum.IntFlag):
    SELF = 1
    NODE = 2
    NETWORK = 4
    ALL = 7


class Trait(enum.IntFlag):
    NONE = 0
    COPIES_BETWEEN_GPUS = 1  # so the peer check comes first
    TAKES_HOST_BUFFERS = 2  # at the receiver
    OPT_IN = 4  # used only if GPUCOMM_ROUTES names it
    QUEUES = 8  # its copy can be queued behind both ends' streams


class Row(NamedTuple):
    name: str
    carries: str  # "host" messages, or "small" or "large" device messages
    reach: Reach = Reach.ALL
    traits: Trait = Trait.NONE


# A row's place is its id on the wire, and its bit in a mask. A sender tries them in this order.
ROUTES = (
    Row("host", "host"),
    Row("inline", "small"),
    Row("local", "large", Reach.SELF, Trait.COPIES_BETWEEN_GPUS | Trait.QUEUES),
    Row("ipc", "large", Reach.NODE, Trait.COPIES_BETWEEN_GPUS | Trait.QUEUES),
    Row("bounce", "large", Reach.NODE, Trait.COPIES_BETWEEN_GPUS),
    Row("passthrough", "large", Reach.NODE | Reach.NETWORK, Trait.OPT_IN),
    Row("staged", "large", Reach.ALL, Trait.TAKES_HOST_BUFFERS),
)
NAMES = tuple(row.name for row in ROUTES)
# Above every route's bit in a peer's mask. It is dropped if the two cannot map VMM memory, and ipc
# then stays for other memory.
MAPS_VMM = 1 << 32


def reach_between(rank: int, other: int, *, share_node: bool) -> Reach:
    return Reach.SELF if rank == other else Reach.NODE if share_node else Reach.NETWORK
