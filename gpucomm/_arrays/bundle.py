"""`gpucomm.bundle`."""

import itertools
from collections.abc import Iterable
from typing import Any

from gpucomm._arrays.bundles import Bundle
from gpucomm._arrays.protocols import inspect_message, is_array
from gpucomm._base.errors import BufferTypeError, BufferValueError

MOST_ARRAYS = 1 << 16


def bundle(arrays: Iterable[object]) -> Any:
    """Many arrays of one dtype and one device, as one buffer for any message or collective.

    It copies nothing, and keeps the arrays alive. Their elements travel array after array.
    """
    if is_array(arrays):
        raise BufferTypeError("a bundle takes a list of arrays, not one array: write [array]")
    members = tuple(itertools.islice(arrays, MOST_ARRAYS + 1))
    if not 0 < len(members) <= MOST_ARRAYS:
        amount = "more" if members else "none"
        raise BufferValueError(f"a bundle takes 1 to {MOST_ARRAYS} arrays, and got {amount}")
    made = Bundle(members)
    inspect_message(made)
    return made
