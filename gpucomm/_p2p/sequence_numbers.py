"""The arrays that one rank sends another inside objects are numbered in sequence."""

import threading
from collections import defaultdict


class SequenceNumbers:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # a destructor may redeem
        self._issued: defaultdict[int, int] = defaultdict(int)
        self._next_expected: defaultdict[int, int] = defaultdict(int)
        self._passed_over: defaultdict[int, set[int]] = defaultdict(set)

    def issue(self, dest: int, count: int) -> range:
        with self._lock:
            first = self._issued[dest]
            self._issued[dest] = first + count
        return range(first, first + count)

    def redeem(self, source: int, numbers: range) -> bool:
        """False if these have been redeemed before, so that nothing would answer a receive."""
        with self._lock:
            passed_over = self._passed_over[source]
            if numbers.start >= self._next_expected[source]:
                passed_over.update(range(self._next_expected[source], numbers.start))
                self._next_expected[source] = numbers.stop
                return True
            is_unused = numbers.start in passed_over
            passed_over.difference_update(numbers)
            return is_unused
