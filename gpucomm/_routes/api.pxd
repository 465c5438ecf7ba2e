# All that the layers above cimport from this folder. Each name is described where it is declared.
from gpucomm._routes.peer_check cimport (
    CHECKING, CORRUPT, SOUND, UNCHECKED, PeerCheck, ShownPattern, Verdict, allocate_pattern,
    awaits_pattern, check_kernels, check_peer, export_pattern, release_pattern, show_pattern,
)
from gpucomm._routes.pipeline cimport (
    Chunk, Pipeline, Stages, bytes_left, end_upload, pull, start_in_slot, upload_chunk, usual_depth,
)
from gpucomm._routes.route cimport Refusal, Route, Transfer
from gpucomm._routes.table cimport (
    count_refusal, enter_route, find_route, first_route, is_lasting, leave_route, load_routes,
    maps_vmm, pass_to_route, reason_of, refuse, route_bit, routes_between_gpus,
    routes_into_host_buffers, routes_that_queue, stand_by_in,
)
