"""The Python names that the layers above import from this folder."""

from gpucomm._progress.engine import ProgressPause
from gpucomm._progress.request import Pending

__all__ = ["Pending", "ProgressPause"]
