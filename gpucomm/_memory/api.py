"""The Python names that the layers above import from this folder."""

from gpucomm._memory import allocation
from gpucomm._memory.allocation import Allocation
from gpucomm._memory.ipc_handle import identity_of_process
from gpucomm._memory.scratch import Scratch, borrow_on

__all__ = ["Allocation", "Scratch", "allocation", "borrow_on", "identity_of_process"]
