from gpucomm._driver.context cimport Context
from gpucomm._driver.pointer cimport Memory
from gpucomm._driver.table cimport gc_address, gc_stream


# For work that asks for a device: these call cuInit, and need the GIL.

# Checks an ordinal. For None, the current context's device, else 0. Creates no context.
cdef int choose_device(object device) except -1
# The current context if it is on that device, else the device's primary one.
cdef Context *choose_context(int device) except NULL


# These need the GIL.

# The context that owns device or pinned memory.
cdef Context *context_of(const Memory *memory) except NULL
# The same by address. Raises BufferAccessError if the driver does not know the address.
cdef Context *context_at(gc_address address) except NULL
# The context in which the program uses the device; NULL if it has none. Never creates one.
# Device -1 stands for that of the current context.
cdef Context *context_in_use(int device) except? NULL

# As `enter`: pass the result to `leave`.
cdef int make_current(Context *context) except -1
# The same, but raises UnsupportedError, and leaves the capture intact, if the stream is captured.
cdef int make_current_for(Context *context, gc_stream stream) except -1
# Blocks, without the GIL, until the stream's queued work is done. It refuses a captured stream as
# above, and disturbs no other capture.
cdef int wait_for_stream(gc_stream stream, Context *context) except -1
