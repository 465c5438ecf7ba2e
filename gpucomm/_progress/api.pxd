# All that the layers above cimport from this folder. Each name is described where it is declared.
from gpucomm._progress.communicator cimport (
    RECENT_CALLS, CallSize, CollectiveState, Communicator, ErrorNotification, Nodes, Peer,
    PostedReceive, Probed, Truncation, Withdrawal, drop_routes, is_out_of_band_tag, is_rts,
    note_peers_gpu, out_of_band_tag, out_of_band_tags, read_record, record_agreeing,
    record_small_call, release_communicator, shares_gpu,
)
from gpucomm._progress.confirmation cimport (
    ask_sources, check_sources, expects_questions, note_queued_work, own_sources, report_if_broken,
)
from gpucomm._progress.control cimport (
    Partner, fail_protocol, has_delivered, notify, read_controls, send_control, set_control_handler,
    start_listening, stop_listening,
)
from gpucomm._progress.engine cimport (
    FROM_CALL, FROM_INSIDE_MPI, FROM_RELAXED_CALL, Caller, active_operations, advance_now,
    ask_for_full_pass, attend, await_pause, begin_last_pause, callers_tick, count_passed_requests,
    current_caller, full_passes, keep_ticking, leave_unobserved, mark_recent,
    operations_needing_python, poll, poll_every_pass, progress_lock, run_as_pass, set_tick_callback,
    spin, start_engine, start_housekeeping, stop_engine, stop_progress_thread, submit, submit_idle,
    submit_later, thread_is_wanted, wait_for, wait_native, wake_progress_thread,
)
from gpucomm._progress.events cimport (
    Event, StreamOrder, bind_to_stream, download_in_stream, has_no_work, is_complete,
    place_in_stream, record_done_event, record_ready_event, release_event, start_copy,
    stream_takes_work,
)
from gpucomm._progress.handover cimport (
    Handover, Left, confirm_batches, is_handed_over, leave_to_stream,
)
from gpucomm._progress.ipc_events cimport (
    EVENT_AWAITED, EVENT_UNSEEN, PeerEvent, acknowledge_event, come_after, has_spare_events,
    open_interprocess_event, order_of, record_interprocess_event, release_interprocess_event,
)
from gpucomm._progress.operation cimport (
    FINISHED, MOVED, TRANSFER_FAILURE, UNSUPPORTED_FAILURE, WAITING, Operation, Progress,
    cancellable_is_over, check_mpi, check_result, fail, fail_mpi, fail_with, failure_error,
    finish_release, has_failed, keep_late_failure, lacks_memory, late_failures, new_operation,
    record_transfer, release_operation, request_is_over, run_deferred_releases, take_over_release,
    was_cancelled,
)
from gpucomm._progress.request cimport (
    Awaited, Pending, attach_grequest, link_pending, linked_pending, linked_type, new_request,
    set_pending, wait_for_all, wait_for_one,
)
from gpucomm._progress.trace cimport (
    FOR_ORDER, FOR_PEER, FOR_SLOT, Activity, begin_activity, check_activity, describe, end_activity,
    is_reporting, is_tracing, label_of,
)
from gpucomm._progress.wait_streams cimport WaitStream, make_wait, mark_end, take_wait_stream
from gpucomm._progress.wire cimport (
    CONTROL_AGREEING, CONTROL_CHECK_PATTERN, CONTROL_CHECK_REQUEST, CONTROL_CHUNK, CONTROL_CREDIT,
    CONTROL_CTS, CONTROL_DONE_EVENT, CONTROL_ERROR, CONTROL_FAILED, CONTROL_FETCH, CONTROL_FIN,
    CONTROL_FREED, CONTROL_HANDOVER, CONTROL_NACK, CONTROL_PING, CONTROL_PONG, CONTROL_READY,
    CONTROL_READY_EVENT, CONTROL_REMOTE_KEY, CONTROL_RTS_ACK, CONTROL_SHORT_OF_MEMORY, CONTROL_TAG,
    CONTROL_WITHDRAWN, REFUSAL_SIZE, RTS_SIZE, TEXT_SIZE, Control, ControlKind, IpcEventHandle,
    Nack, RemoteKey, Rts, RtsBytes, chunk_tag,
)
