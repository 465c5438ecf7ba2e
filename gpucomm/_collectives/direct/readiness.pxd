from gpucomm._base.counters cimport Reason
from gpucomm._collectives.plan cimport Plan


# On the caller's thread, once the workspaces have their contexts. It may load the kernels, and may
# leave the plan with stand-ins.
cdef void choose_readiness(Plan *plan) noexcept nogil
# Counts the reason for `stats`, and leaves the plan UNABLE. Its stand-ins stay.
cdef void decline(Plan *plan, Reason reason, const char *text, int result=*) noexcept nogil
# Whether it has nothing to send or receive, and so is ready without any of that.
cdef bint has_no_bytes(const Plan *plan) noexcept nogil
