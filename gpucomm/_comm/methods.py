"""What gpucomm does with every method of mpi4py's communicators, requests and messages, and with
whatever else takes a buffer. One that is missing here, such as a future one, refuses device memory.
"""

import enum


class Policy(enum.Enum):
    DEVICE = "Takes device buffers"
    OBJECTS = "Carries device arrays inside objects, out of band"
    COPIED = "Takes device buffers, through a copy on the host"
    KERNEL = "Takes device buffers: by a kernel where one applies, and else through the host"
    ENDS_COPIED = "Completes the calls that were made with device buffers"
    WINDOW = "Device memory only if the MPI reports CUDA support; else it raises `UnsupportedError`"
    OWN_MEMORY = "Only for memory from `Alloc_mem`"
    HOST_ONLY = "Host buffers only: a device buffer raises `UnsupportedError`"
    DERIVES = "Returns a wrapped communicator"
    CONNECTS = "Returns an intercommunicator to another program"
    CONVERTS = "Returns an object that works as the handle's first one does"
    FREES = "Releases gpucomm's resources too, and invalidates every view"
    COMPLETES = "Works on requests for device transfers"
    BARRIER = "MPI's own barrier, which matches one made from C"
    NAMES_CUDA = "Its `mpi_memory_alloc_kinds` names `cuda`, where there is a driver"
    UNCHANGED = "mpi4py's own"


_COLLECTIVES = """
    Bcast Gather Gatherv Scatter Scatterv Allgather Allgatherv Alltoall Alltoallv Alltoallw
    Reduce Allreduce Reduce_scatter Reduce_scatter_block Scan Exscan
    Neighbor_allgather Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv Neighbor_alltoallw
"""
_OBJECT_COLLECTIVES = """
    bcast gather scatter allgather alltoall reduce allreduce scan exscan
    neighbor_allgather neighbor_alltoall
"""
_POINT_TO_POINT = "Send Bsend Ssend Rsend Recv"
_FROM_HANDLES = "fromhandle fromint f2py"
_TO_HANDLES = "tohandle toint py2f"
_ATTACHED_BUFFER = "Attach_buffer Detach_buffer Flush_buffer Iflush_buffer"


def _all_forms(blocking: str) -> str:
    return " ".join(f"{name} I{name.lower()} {name}_init" for name in blocking.split())


def _table(names: dict[Policy, str]) -> dict[str, Policy]:
    return {name: policy for policy, text in names.items() for name in text.split()}


COMMUNICATOR = _table(
    {
        Policy.DEVICE: f"""
            {_all_forms(_POINT_TO_POINT)} Sendrecv Isendrecv Sendrecv_replace Isendrecv_replace
            Probe Iprobe Mprobe Improbe {_ATTACHED_BUFFER}
            {_all_forms(_COLLECTIVES)}
        """,
        Policy.OBJECTS: f"""
            send bsend ssend recv sendrecv isend ibsend issend irecv probe iprobe mprobe improbe
            {_OBJECT_COLLECTIVES}
        """,
        Policy.HOST_ONLY: "Psend_init Precv_init Iagree",
        Policy.DERIVES: """
            Clone Dup Dup_with_info Idup Idup_with_info Create Create_group Create_from_group
            Create_from_groups Split Split_type Create_cart Create_graph Create_dist_graph
            Create_dist_graph_adjacent Sub Create_intercomm Merge Shrink
        """,
        Policy.CONNECTS: "Spawn Spawn_multiple Accept Connect Join Get_parent",
        Policy.NAMES_CUDA: "Get_info",
        Policy.FREES: "Free free Disconnect",
        Policy.BARRIER: "Barrier Ibarrier Barrier_init barrier",
        Policy.UNCHANGED: f"""
            {_FROM_HANDLES} {_TO_HANDLES} Abort Compare Ishrink
            Get_group Get_size Get_rank Get_remote_group Get_remote_size Is_inter Is_intra
            Set_info Get_name Set_name Get_attr Set_attr Delete_attr
            Create_keyval Free_keyval Create_errhandler Get_errhandler Set_errhandler
            Call_errhandler Revoke Is_revoked Get_failed Ack_failed Agree
            Get_topology Cart_map Graph_map Get_dim Get_dims Get_topo Get_cart_rank Get_coords
            Shift Get_neighbors Get_neighbors_count Get_dist_neighbors Get_dist_neighbors_count
        """,
    }
)
# These wait for other ranks in one of MPI's own calls, which no operation of the engine stands for.
WAITING_INSIDE_MPI = frozenset(
    [name for name, policy in COMMUNICATOR.items() if policy in (Policy.DERIVES, Policy.BARRIER)]
    + [f"{name}_init" for name in _COLLECTIVES.split()]
    + _OBJECT_COLLECTIVES.split()
)
REQUEST = _table(
    {
        Policy.COMPLETES: """
            Wait Waitall Waitany Waitsome Test Testall Testany Testsome
            wait waitall waitany waitsome test testall testany testsome
            Get_status Get_status_all Get_status_any Get_status_some
            get_status get_status_all get_status_any get_status_some
            Cancel cancel Free free Start Startall
        """,
        Policy.CONVERTS: _FROM_HANDLES,
        Policy.UNCHANGED: f"""
            {_TO_HANDLES} Pready Pready_range Pready_list Parrived Complete complete
        """,
    }
)
MESSAGE = _table(
    {
        Policy.DEVICE: "Probe Iprobe Recv Irecv",
        Policy.OBJECTS: "probe iprobe recv irecv",
        Policy.CONVERTS: _FROM_HANDLES,
        Policy.UNCHANGED: f"{_TO_HANDLES} free",
    }
)
_FILE_READS = """
    Read Read_all Read_at Read_at_all Read_shared Read_ordered
    Iread Iread_all Iread_at Iread_at_all Iread_shared
    Read_all_begin Read_all_end Read_at_all_begin Read_at_all_end
    Read_ordered_begin Read_ordered_end
"""
_FILE_WRITES = _FILE_READS.replace("Read", "Write").replace("Iread", "Iwrite")
_ONE_SIDED = """
    Put Get Accumulate Get_accumulate Fetch_and_op Compare_and_swap
    Rput Rget Raccumulate Rget_accumulate
"""
_WINDOW_COMPLETIONS = """
    Fence Complete Unlock Unlock_all Flush Flush_all Flush_local Flush_local_all Free
"""
OTHER_CLASSES = {
    "File": _table({Policy.COPIED: f"{_FILE_READS} {_FILE_WRITES}", Policy.ENDS_COPIED: "Close"}),
    "Win": _table(
        {
            Policy.COPIED: _ONE_SIDED,
            Policy.ENDS_COPIED: _WINDOW_COMPLETIONS,
            Policy.WINDOW: "Create Attach Detach",
        }
    ),
    "Datatype": _table(
        {Policy.KERNEL: "Pack Unpack", Policy.COPIED: "Pack_external Unpack_external"}
    ),
    "Op": _table({Policy.KERNEL: "Reduce_local"}),
    "Session": _table({Policy.DEVICE: _ATTACHED_BUFFER}),
}
FUNCTIONS = _table(
    {
        Policy.DEVICE: _ATTACHED_BUFFER,
        Policy.OWN_MEMORY: "Free_mem",
        Policy.UNCHANGED: "Get_address",
    }
)
