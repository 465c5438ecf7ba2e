"""Whether NCCL runs two ranks on one GPU, as it is and if each takes itself for another host.

Run it on two ranks, with `same` or `apart`. Between hosts NCCL uses sockets, here on loopback.
"""

import os
import sys

from mpi4py import MPI


def main(hosts):
    world = MPI.COMM_WORLD
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    if hosts == "apart":
        os.environ["NCCL_HOSTID"] = f"rank{world.rank}"
    import torch  # noqa: I001 (first, since it brings NCCL)
    import cupy
    from cupy.cuda import nccl

    values = cupy.full(1 << 18, world.rank + 1, cupy.float32)
    try:
        comm = nccl.NcclCommunicator(2, world.bcast(nccl.get_unique_id()), world.rank)
        address = values.data.ptr
        comm.allReduce(address, address, values.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        outcome = "the right sum" if (values == 3).all() else "a wrong sum"
    except nccl.NcclError as error:
        outcome = str(error)
    if world.rank == 0:
        version = ".".join(map(str, torch.cuda.nccl.version()))
        print(f"NCCL {version}, two ranks on one GPU, hosts {hosts}: {outcome}")


if __name__ == "__main__":
    main(*sys.argv[1:])
