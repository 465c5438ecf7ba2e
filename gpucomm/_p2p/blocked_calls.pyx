"""Stands in for threads that are blocked in one of MPI's own calls, at no cost to quick ones."""

from gpucomm._base.threads cimport pthread_mutex_lock, pthread_mutex_t, pthread_mutex_unlock
from gpucomm._progress.control cimport read_notes
from gpucomm._progress.engine cimport keep_ticking, run_as_turn, set_tick_callback
from gpucomm._progress.trace cimport check_activity

cdef enum:
    TICKS_BETWEEN_READS = 8

cdef pthread_mutex_t lock  # taken before the engine's
cdef Vigil *vigils = NULL


cdef void begin_vigil(Vigil *vigil, Channel *channel, Activity *activity) noexcept nogil:
    global vigils
    pthread_mutex_lock(&lock)
    vigil[0] = Vigil(channel, activity, 0, vigils)
    vigils = vigil
    pthread_mutex_unlock(&lock)
    keep_ticking()


cdef void end_vigil(Vigil *vigil) noexcept nogil:
    cdef Vigil **link = &vigils
    pthread_mutex_lock(&lock)
    while link[0] != vigil:
        link = &link[0].next
    link[0] = vigil.next
    pthread_mutex_unlock(&lock)


cdef void read_notes_of(void *channel) noexcept nogil:
    read_notes(<Channel *>channel)


cdef bint on_tick() noexcept nogil:
    pthread_mutex_lock(&lock)
    cdef Vigil *vigil = vigils
    cdef bint is_watching = vigil != NULL
    while vigil != NULL:
        vigil.ticks = (vigil.ticks + 1) % TICKS_BETWEEN_READS
        if vigil.activity != NULL:
            check_activity(vigil.activity, False)
        if vigil.ticks == 0 and vigil.channel != NULL:
            run_as_turn(read_notes_of, vigil.channel)
        vigil = vigil.next
    pthread_mutex_unlock(&lock)
    return is_watching


set_tick_callback(on_tick)
