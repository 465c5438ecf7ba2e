from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_stream


# These need the GIL.

# A stream of ours for a DLPack producer to make wait. The context must be current.
cdef gc_stream consumer_stream(Context *context) except NULL
# A consumer stream in `target` that waits for `stream`, which is in `source`.
cdef gc_stream carry_over(gc_stream stream, Context *source, Context *target) except NULL
