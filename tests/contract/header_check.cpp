// Compiles only if each entry's parameters, and each constant, match cuda.h's.

// With this, cuda.h declares every symbol under its exact name, older revisions included.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>

#include <cstddef>
#include <type_traits>

namespace ours {
#include "api.h"
}

// Our spelling of each of cuda.h's types. Enums are ints, and so is a pointer's target.
template <class T> struct Ours { using type = std::conditional_t<std::is_enum_v<T>, int, T>; };
template <class T> using Spelled = typename Ours<T>::type;
template <class T> struct Ours<T *> { using type = Spelled<T> *; };
template <class T> struct Ours<const T> { using type = const Spelled<T>; };
template <class R, class... P> struct Ours<R(P...)> { using type = Spelled<R>(Spelled<P>...); };

#define SAME_TYPE(theirs, name) \
    template <> struct Ours<theirs> { using type = ours::name; }; \
    static_assert(sizeof(theirs) == sizeof(ours::name), #theirs " differs");
SAME_TYPE(CUcontext, gc_context)
SAME_TYPE(CUstream, gc_stream)
SAME_TYPE(CUevent, gc_event)
SAME_TYPE(CUlinkState, gc_link)
SAME_TYPE(CUmodule, gc_module)
SAME_TYPE(CUfunction, gc_function)
SAME_TYPE(CUDA_MEMCPY2D, gc_copy_2d)
SAME_TYPE(CUuuid, gc_uuid)
SAME_TYPE(CUipcMemHandle, gc_ipc_memory)
SAME_TYPE(CUipcEventHandle, gc_ipc_event)
SAME_TYPE(CUgraph, graph_handle)
SAME_TYPE(CUmemAllocationProp, gc_vmm_properties)
SAME_TYPE(CUmemAccessDesc, gc_access)

namespace ours {
static_assert(offsetof(gc_vmm_properties, location) == offsetof(CUmemAllocationProp, location));
static_assert(offsetof(gc_access, flags) == offsetof(CUmemAccessDesc, flags));

#define SAME_PLACE(field, theirs) \
    static_assert(offsetof(gc_copy_2d, field) == offsetof(CUDA_MEMCPY2D, theirs));
#define SAME_ROWS(end, prefix) \
    SAME_PLACE(end.type, prefix##MemoryType) SAME_PLACE(end.host, prefix##Host) \
    SAME_PLACE(end.device, prefix##Device) SAME_PLACE(end.pitch, prefix##Pitch)
SAME_ROWS(source, src)
SAME_ROWS(target, dst)
SAME_PLACE(width, WidthInBytes)
SAME_PLACE(height, Height)

#define CHECK_ENTRY(field, symbol, capability, parameters) \
    static_assert(std::is_same_v<Spelled<decltype(::symbol)>, gc_result parameters>, \
                  #symbol " differs");
#define CHECK_CONSTANT(name, cuda_name, value) \
    static_assert(static_cast<int>(cuda_name) == value, #cuda_name " differs");

ALL_ENTRIES(CHECK_ENTRY)
GC_DRIVER_CONSTANTS(CHECK_CONSTANT)
EMULATOR_CONSTANTS(CHECK_CONSTANT)

#ifdef WITH_MISTAKES
CHECK_ENTRY(, cuMemAlloc, , (gc_address *address, size_t size))
CHECK_ENTRY(, cuStreamQuery, , (gc_event event))
CHECK_CONSTANT(, CUDA_ERROR_NOT_READY, 601)
#endif
}
