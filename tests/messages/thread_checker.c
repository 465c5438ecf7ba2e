/* A preloaded MPI profiler that counts the calls made on the main thread, and on any other.
   It needs no mpi.h, since every argument fits a register. */
#define _GNU_SOURCE
#include <stdint.h>
#include <unistd.h>

typedef intptr_t A;
typedef int (*Function)(A, A, A, A, A, A, A, A, A, A, A, A);

_Atomic long on_main_thread, on_other_threads;

/* The test sets each `next_`: mpi4py loads MPI after this library. */
#define X(name)                                                                 \
    Function next_##name;                                                       \
    int MPI_##name(A a, A b, A c, A d, A e, A f, A g, A h, A i, A j, A k, A l)  \
    {                                                                           \
        ++*(gettid() == getpid() ? &on_main_thread : &on_other_threads);        \
        return next_##name(a, b, c, d, e, f, g, h, i, j, k, l);                 \
    }

X(Isend) X(Issend) X(Irecv) X(Imrecv) X(Iprobe) X(Improbe) X(Test) X(Cancel) X(Request_free)
X(Grequest_complete) X(Pack) X(Unpack) X(Reduce_local) X(Type_free) X(Comm_free) X(Iallreduce)

Function next_Finalize;

/* MPI's rule is that other threads have made their last call by now. */
int MPI_Finalize(void)
{
    long calls = on_other_threads;
    usleep(20000);
    if (on_other_threads != calls)
        _exit(7);
    return next_Finalize(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0);
}
