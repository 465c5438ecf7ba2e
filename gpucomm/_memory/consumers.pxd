from gpucomm._driver.context cimport Context
from gpucomm._driver.table cimport gc_stream


# These need the GIL.

# The context in which the program uses the device; NULL if it has none. Never creates one.
# Device -1 stands for that of the current context.
cdef Context *context_in_use(int device) except? NULL
# A stream of ours for a DLPack producer to make wait. The context must be current.
cdef gc_stream consumer_stream(Context *context) except NULL
# A consumer stream in `target` that waits for `stream`, which is in `source`.
cdef gc_stream carry_over(gc_stream stream, Context *source, Context *target) except NULL
# Blocks, without the GIL, until the stream's queued work is done.
cdef int wait_for_stream(gc_stream stream, Context *context) except -1
