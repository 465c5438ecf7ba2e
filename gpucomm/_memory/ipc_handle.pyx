"""CUDA IPC handles of this process's allocations."""

from libc.string cimport memset
from posix.unistd cimport getpid

from gpucomm._base.threads cimport (
    monotonic_seconds, pthread_atfork, pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock,
)
from gpucomm._driver.context cimport (
    Context, context_of_memory, enter, leave, relax_capture, restore_capture,
)
from gpucomm._driver.table cimport GC_NOT_SUPPORTED, cu, failed, gc_result

import os

cdef enum:
    EXPORT_SLOTS = 4096

cdef uint64_t GOLDEN_RATIO = 0x9E3779B97F4A7C15ULL
cdef uint64_t identity = int.from_bytes(os.urandom(8), "little") | 1

cdef pthread_mutex_t lock
# Direct-mapped, since buffer ids count up and a collision costs only one cheap call.
cdef IpcHandle exports[EXPORT_SLOTS]


cdef uint64_t process_identity() noexcept nogil:
    return identity


def identity_of_process() -> int:
    return identity


cdef int export_memory(const Memory *memory, IpcHandle *ipc_handle, Fault *fault) noexcept nogil:
    cdef IpcHandle *slot = &exports[memory.buffer_id % EXPORT_SLOTS]
    pthread_mutex_lock(&lock)
    cdef IpcHandle found = slot[0]
    pthread_mutex_unlock(&lock)
    if found.process == identity and found.buffer_id == memory.buffer_id:
        ipc_handle[0] = found
        return 0

    if cu.ipc_export_memory == NULL:
        failed(GC_NOT_SUPPORTED, "cuIpcGetMemHandle", fault)
        return -1
    cdef Context *context = context_of_memory(memory, fault)
    cdef int entered = -1 if context == NULL else enter(context, fault)
    if entered == -1:
        return -1
    cdef int capture_mode = relax_capture()
    cdef gc_result code = cu.ipc_export_memory(&found.key.cuda_ipc, memory.base)
    restore_capture(capture_mode)
    leave(entered)
    if failed(code, "cuIpcGetMemHandle", fault):
        return -1
    found.process = identity
    found.buffer_id = memory.buffer_id
    found.base = memory.base
    found.size = memory.size
    pthread_mutex_lock(&lock)
    slot[0] = found
    pthread_mutex_unlock(&lock)
    ipc_handle[0] = found
    return 0


cdef void after_fork_in_child() noexcept nogil:
    global identity
    cdef uint64_t nanoseconds = <uint64_t>(monotonic_seconds() * 1e9)
    identity = ((identity ^ nanoseconds) * GOLDEN_RATIO + <uint64_t>getpid()) * GOLDEN_RATIO
    memset(&lock, 0, sizeof(lock))


pthread_atfork(NULL, NULL, after_fork_in_child)
