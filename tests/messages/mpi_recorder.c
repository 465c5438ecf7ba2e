/* A preloaded MPI profiler that counts nonblocking sends and tests, and says that MPI is
   CUDA-aware if $SAYS_CUDA_AWARE is set. It needs no mpi.h, since every argument fits a register. */
#include <stdint.h>
#include <stdlib.h>

typedef int (*Function)(intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t, intptr_t);

/* The test sets these: mpi4py loads MPI after this library. */
Function next_isend, next_test;
int (*get_context)(void **);

_Atomic long isends, tests_without_context, tests_in_context;

int MPI_Isend(intptr_t a, intptr_t b, intptr_t c, intptr_t d, intptr_t e, intptr_t f, intptr_t g)
{
    isends++;
    return next_isend(a, b, c, d, e, f, g);
}

int MPI_Test(intptr_t request, intptr_t flag, intptr_t status)
{
    void *context = NULL;
    if (get_context != NULL && get_context(&context) == 0)
        ++*(context ? &tests_in_context : &tests_without_context);
    return next_test(request, flag, status, 0, 0, 0, 0);
}

int MPIX_Query_cuda_support(void)
{
    return getenv("SAYS_CUDA_AWARE") != NULL;
}
