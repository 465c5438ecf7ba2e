# All that the layers above cimport from this folder. Each name is described where it is declared.
from gpucomm._memory.context_buffers cimport (
    ContextBuffer, ContextBuffers, acquire_context_buffer, forget_context_buffers,
    release_context_buffer, trim_context_buffers,
)
from gpucomm._memory.exports cimport add_importer, check_exports, export_range, why_not_exportable
from gpucomm._memory.host_buffers cimport HostRecvBuffer, return_recv_buffer, take_recv_buffer
from gpucomm._memory.ipc_cache cimport (
    Mapping, MappingRequest, acquire_mapping, forget_freed, forget_unreachable, has_room_for,
    make_room_for, release_and_close_mapping, release_mapping, release_requested_mapping,
    request_mapping,
)
from gpucomm._memory.ipc_handle cimport IpcHandle, export_memory, is_span, process_identity
from gpucomm._memory.pinned cimport (
    ALL_OUT, CANNOT_GROW, GROWING, POOL_DOWNLOAD, POOL_MEDIUM, POOL_SMALL, POOL_UPLOAD, PoolName,
    Shortage, Slot, has_free_slot, pool_for_whole, return_slot, slot_size, stock_pool, take_slot,
)
from gpucomm._memory.scratch cimport (
    Scratch, borrow, capacity_for, is_overdrawn, reserve_scratch, would_overdraw,
)
from gpucomm._memory.vmm_spans cimport is_span_gone
