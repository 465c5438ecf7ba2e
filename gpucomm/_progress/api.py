"""The Python names that the layers above import from this folder."""

from gpucomm._progress.engine import pause_progress_thread, resume_progress_thread
from gpucomm._progress.request import Pending

__all__ = ["Pending", "pause_progress_thread", "resume_progress_thread"]
