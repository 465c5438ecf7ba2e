from libc.stdint cimport int64_t

from gpucomm._collectives.plan cimport Place, Plan
from gpucomm._collectives.schedule.segment cimport Segment
from gpucomm._driver.table cimport Fault
from gpucomm._memory.api cimport IpcHandle
from gpucomm._message.blocks cimport Side


# On the caller's thread, once the workspaces have their contexts. They say whether it serves.

# Takes pinned memory for both buffers.
cdef bint stand_in_on_host(Plan *plan, int64_t limit) noexcept nogil
# Marks the buffers that kernels could not reach. The workspaces must then have their stand-ins.
cdef bint stand_in_on_device(Plan *plan, bint peers_map_vmm) noexcept nogil

# For a buffer that peers can reach, or its stand-in. The result is as `export_range`'s.
cdef int export_side(const Side *side, IpcHandle *ipc_handle, Fault *fault) noexcept nogil
cdef bint is_vmm(const Side *side) noexcept nogil

# What a workspace must have for the stand-ins.
cdef int64_t stand_in_size(const Plan *plan, Place place) noexcept nogil
cdef void drop_stand_ins(Plan *plan) noexcept nogil

# The same on every rank, once they have agreed.
cdef int64_t count_portions(const Plan *plan) noexcept nogil
# Between these two, the plan's buffers are that portion of the program's, or its stand-ins.
cdef void enter_portion(Plan *plan, int64_t portion) noexcept nogil
cdef void leave_portion(Plan *plan) noexcept nogil

# One segment each, within a portion: before the collective, and after it.
cdef void write_filling(Segment *segment) noexcept nogil
cdef void write_emptying(Segment *segment) noexcept nogil
