"""Messages and collectives on a communicator that is not wrapped, such as an intercommunicator.

They are MPI's own, so the other ranks need not use gpucomm.
"""

from mpi4py import MPI

from gpucomm._collectives.api import ROLES
from gpucomm._comm.collectives import neighbors_of
from gpucomm._comm.copied.calls import Access, Call, Method, Role, on_copies, parameters_of
from gpucomm._comm.handles import state_of
from gpucomm._p2p.api import CommView

_BUFFERS = ("buf", "sendbuf", "recvbuf")
_COLLECTIVES = {form: name for name in ROLES for form in (name, f"I{name.lower()}", f"{name}_init")}


def _send_or_receive(call: Call) -> object:
    name = call.original.__name__.lower()
    # MPICH gives Isendrecv no usable status.
    received = Access.UPDATED if name.startswith("isendrecv") else Access.RECEIVED
    only = Access.UPDATED if "replace" in name else received if "recv" in name else Access.READ
    if name.startswith("isendrecv") and call.arguments.get("source") == MPI.PROC_NULL:
        only, received = Access.READ, Access.IGNORED
    call.copy_buffers({"buf": Role(only), "sendbuf": Role(Access.READ), "recvbuf": Role(received)})
    return call.make()


def _has_part(comm: MPI.Comm, words: list[str], root: object) -> bool:
    if not comm.Is_inter():
        return "others" not in words if root == comm.rank else "root" not in words
    if root is None:
        return True
    return root != MPI.PROC_NULL and ("root" in words) == (root == MPI.ROOT)


def _count_blocks(comm: MPI.Comm, name: str, words: list[str], is_sent: bool) -> int:
    if "neighbours" in words:
        return len(neighbors_of(comm)[is_sent])
    if "ranks" not in words:
        return 1
    if comm.Is_inter() and "Reduce" not in name:
        return MPI.Intercomm(comm).remote_size
    return comm.size


def _collective(call: Call) -> object:
    comm, arguments, name = call.owner, call.arguments, _COLLECTIVES[call.original.__name__]
    sent, received = (text.split() for text in ROLES[name])
    root = arguments.get("root", 0) if "root" in (*sent, *received) else None
    sendbuf = arguments.get("sendbuf")
    source = sendbuf[0] if isinstance(sendbuf, (list, tuple)) and sendbuf else sendbuf
    if name == "Reduce_scatter_block" and (source is None or source is MPI.IN_PLACE):
        received = sent

    def role(words: list[str], access: Access) -> Role:
        if not _has_part(comm, words, root):
            return Role(Access.IGNORED)
        form = "v" if "v" in words else "w" if "w" in words else ""
        return Role(access, form, _count_blocks(comm, name, words, access is Access.READ))

    sending, receiving = role(sent, Access.READ), role(received, Access.UPDATED)
    only = receiving if sending.access is Access.IGNORED else sending
    op = arguments.get("op", MPI.SUM) if "op" in parameters_of(call.original) else None
    if isinstance(comm_view := state_of(comm), CommView):  # from `plain`
        call.view_stream = comm_view.stream_handle
    call.copy_buffers({"buf": only, "sendbuf": sending, "recvbuf": receiving}, op)
    return call.make()


def method(original: Method) -> Method:
    is_collective = original.__name__ in _COLLECTIVES
    return on_copies(original, _BUFFERS, _collective if is_collective else _send_or_receive)
