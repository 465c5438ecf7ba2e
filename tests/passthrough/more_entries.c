/* Linked with the emulator as libcuda.so.1, this adds the entries that a CUDA-aware Open MPI binds
 * and gpucomm does not use. Its answers hold for memory from cuMemAlloc, which is all that MPI gets. */
#include <stdio.h>

enum { SUCCESS = 0, INVALID_VALUE = 1 };

int cuDeviceGetPCIBusId(char *text, int size, int device)
{
    snprintf(text, size, "0000:%02x:00.0", device);
    return SUCCESS;
}

/* Open MPI sets SYNC_MEMOPS, which does nothing for the asynchronous copies that it makes. */
int cuPointerSetAttribute(void) { return SUCCESS; }

int cuMemGetAllocationPropertiesFromHandle(void) { return INVALID_VALUE; }
int cuMemGetAccess(void) { return INVALID_VALUE; }
int cuMemPoolGetAccess(void) { return INVALID_VALUE; }
