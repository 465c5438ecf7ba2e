# All that the layers above cimport from this folder. Each name is described where it is declared.
from gpucomm._p2p.arguments cimport Arguments
from gpucomm._p2p.calls cimport Call, start_in_pass
from gpucomm._p2p.comm_view cimport CommView, Match, discard_message
from gpucomm._p2p.eager_send cimport announce_error
from gpucomm._p2p.housekeeping cimport BlockedCall, begin_blocked_call, end_blocked_call
from gpucomm._p2p.loans cimport finish_in_stream, test_in_stream, wait_in_stream
from gpucomm._p2p.native_receives cimport ShortReceive, record_truncation
from gpucomm._p2p.packing cimport peek_on_host, unpack_on_host
from gpucomm._p2p.state cimport (
    CommState, attach_communicator, may_have_late_failures, raise_late_failure, start_p2p,
    unattached,
)
from gpucomm._p2p.stream_comms cimport can_queue_in
