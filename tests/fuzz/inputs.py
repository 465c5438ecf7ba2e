"""How many inputs the fuzz tests try, and the mutations that they share."""

import os

import pytest

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
SEED = int(os.environ.get("FUZZ_SEED", "0"))
EDGES = (0, 1, -1, 2, 255, 4096, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63))


def inputs(count):
    """Gives the test its `count`, which the summary reports."""
    return pytest.mark.parametrize("count", [count * SCALE])


def mutated(random, data):
    """The bytes, with one to three changes."""
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at, change = random.randint(0, len(data)), random.randrange(5)
        if change == 0:
            del data[at:]
        elif change == 1:
            data[at:at] = random.randbytes(random.randint(1, 8))
        elif change == 2:
            data[at : at + 8] = random.choice(EDGES).to_bytes(8, "little", signed=True)
        elif at < len(data):
            data[at] ^= 1 << random.randrange(8)
    return bytes(data)
