# Between these two, Python's signal handlers do not run. Those that were due run at the first
# bytecode after the outermost `release_signals`, as they would after one compiled call. They nest,
# and need the GIL. The first returns whether it is the outermost on its thread.
cdef bint hold_signals() noexcept
cdef void release_signals() noexcept
