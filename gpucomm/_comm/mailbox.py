"""What each communicator remembers about the arrays inside objects."""

import threading
from collections import defaultdict

from gpucomm._p2p.comm_view import Endpoint


class Mailbox:
    """Lives while its communicator is open, and after that while a receive of an object is pending.

    The arrays from one rank to another are numbered in sequence; a number is an array's ticket.
    """

    def __init__(self, endpoint: Endpoint) -> None:
        self.public, self.endpoint = endpoint, endpoint.private()
        # As in mpi4py, threads that call the same collective on objects take turns.
        self.turns: dict[str, threading.RLock] = {}
        self._lock = threading.RLock()  # a destructor may redeem
        self._issued: defaultdict[int, int] = defaultdict(int)
        self._next_expected: defaultdict[int, int] = defaultdict(int)
        self._passed_over: defaultdict[int, set[int]] = defaultdict(set)

    def issue(self, dest: int, count: int) -> range:
        with self._lock:
            first = self._issued[dest]
            self._issued[dest] = first + count
        return range(first, first + count)

    def redeem(self, source: int, tickets: range) -> bool:
        """False if these have been redeemed before, so that nothing would answer a receive."""
        with self._lock:
            passed_over = self._passed_over[source]
            if tickets.start >= self._next_expected[source]:
                passed_over.update(range(self._next_expected[source], tickets.start))
                self._next_expected[source] = tickets.stop
                return True
            is_unused = tickets.start in passed_over
            passed_over.difference_update(tickets)
            return is_unused

    def tag_of(self, ticket: int) -> int:
        return ticket % self.endpoint.ticket_limit
