"""Each framework's arrays inside objects. Both ranks do the same, so they fail alike."""

import importlib.util
import traceback

import numpy as np
import pytest

import gpucomm
from tests.frameworks.scenarios import HOST
from tests.support import cuda
from tests.support.messages import held

pytestmark = [pytest.mark.gpu, pytest.mark.mpi(timeout=150, fresh=True)]

LARGE = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)


def needs(*modules):
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"{' and '.join(missing)} cannot be imported")


def run_each(comm, *checks):
    failures = []
    for check in checks:
        try:
            check(comm)
        except Exception:
            failures.append(traceback.format_exc())
    assert not failures, "\n".join(failures)


def swapped(comm, arrays):
    """The peer's arrays, of which some are large. None may have been in the pickle."""
    from mpi4py import MPI

    status = MPI.Status()
    got = comm.sendrecv({"arrays": arrays, "again": arrays[0]}, 1 - comm.rank, status=status)
    assert status.count < 16 << 10 and got["again"] is got["arrays"][0]
    assert [type(array) for array in got["arrays"]] == [type(array) for array in arrays]
    return got["arrays"]


def check_values(arrays, expected, to_host):
    for array, values in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(to_host(array), values, strict=True)


def check_snapshot(comm, array, address, handle, to_host):
    """`array` holds LARGE.nbytes bytes, and its current stream has that handle."""
    stream, peer = cuda.Stream(handle=handle), 1 - comm.rank
    for is_first_use in (True, False):
        receiving = comm.irecv(source=peer)
        if is_first_use:
            stream.fill(address, 1, LARGE.nbytes)
            # Three, so that the allocator has a spare block whatever is still in use.
            sending = comm.isend([array[:] for _ in range(3)], peer)
        else:
            with held(stream):
                stream.fill(address, 2, LARGE.nbytes)
                sending = comm.isend([array], peer)
                stream.fill(address, 3, LARGE.nbytes)
        sending.wait()
        assert (to_host(receiving.wait()[0]) == (1 if is_first_use else 2)).all()
        comm.Barrier()


def cupy_arrays(comm):
    import cupy

    def views(small, large):
        return [
            large,
            large.T,
            large[::2, 1:],
            small,
            small[::-1, ::2],
            small[1, 2, ...],
            small[:0],
        ]

    peer = 1 - comm.rank
    got = swapped(comm, views(cupy.asarray(HOST + comm.rank), cupy.asarray(LARGE + comm.rank)))
    check_values(got, views(HOST + peer, LARGE + peer), cupy.asnumpy)
    assert got[1].flags.f_contiguous and got[2].flags.c_contiguous
    mine = cupy.asarray(LARGE + comm.rank)
    got = [comm.allreduce(mine), comm.allreduce(mine, cupy.maximum), comm.bcast(mine.T, 1)]
    check_values(got, [2 * LARGE + 1, LARGE + 1, LARGE.T + 1], cupy.asnumpy)

    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        array = cupy.empty(LARGE.nbytes, np.uint8)
        check_snapshot(comm, array, array.data.ptr, stream.ptr, cupy.asnumpy)
        mine = cupy.asarray(LARGE + comm.rank)
        comm.Sendrecv_replace(mine, peer)
        check_values([mine], [LARGE + peer], cupy.asnumpy)
    mine += 1
    cupy.cuda.Device().synchronize()
    got = swapped(comm.on_stream(stream), [mine])
    check_values(got, [LARGE + comm.rank + 1], cupy.asnumpy)


def numba_arrays(comm):
    from numba import cuda as numba_cuda

    def to_host(array):
        return array.copy_to_host()

    peer = 1 - comm.rank
    small, large = (numba_cuda.to_device(values + comm.rank) for values in (HOST, LARGE))
    fortran = numba_cuda.to_device(np.asfortranarray(HOST + comm.rank))
    got = swapped(comm, [large, large[::2, 1:], small[1:, ::2], fortran])
    expected = [LARGE, LARGE[::2, 1:], HOST[1:, ::2], HOST]
    check_values(got, [values + peer for values in expected], to_host)
    assert got[3].is_f_contiguous() and not got[3].is_c_contiguous()
    empty, scalar = swapped(comm, [numba_cuda.device_array(shape) for shape in ((0, 3), ())])
    assert (empty.shape, scalar.shape) == ((0, 3), ())

    handle = cuda.Stream().handle
    stream = numba_cuda.external_stream(handle)
    array = numba_cuda.device_array(LARGE.nbytes, np.uint8, stream=stream)
    check_snapshot(comm, array, array.__cuda_array_interface__["data"][0], handle, to_host)


def torch_tensors(comm):
    import torch

    def tensors(rank, device):
        small, large = (torch.from_numpy(values + rank).to(device) for values in (HOST, LARGE))
        labelled = small.clone()
        labelled.label = rank
        return [
            *(large, large.T, large[::2, 1:], large.bfloat16(), small[1, 2], small[:0], small > 5),
            small.reshape(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
            torch.complex(small, small).conj(),
            small.clone().requires_grad_(),
            torch.nn.Parameter(large),
            labelled,
        ]

    got, expected = swapped(comm, tensors(comm.rank, "cuda")), tensors(1 - comm.rank, "cpu")
    for tensor, values in zip(got, expected, strict=True):
        assert tensor.device == torch.device("cuda", torch.cuda.current_device())
        assert (tensor.dtype, tensor.requires_grad) == (values.dtype, values.requires_grad)
        assert torch.equal(tensor.detach().cpu(), values.detach().resolve_conj())
    assert [got[index].stride() for index in (1, 7)] == [(1, 1024), expected[7].stride()]
    assert got[-1].label == 1 - comm.rank
    mine = torch.from_numpy(LARGE + comm.rank).cuda()
    got = [comm.allreduce(mine), *comm.allgather(mine)]
    check_values(got, [2 * LARGE + 1, LARGE, LARGE + 1], lambda tensor: tensor.cpu().numpy())
    assert not comm.sendrecv(torch.ones(2), 1 - comm.rank).is_cuda

    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensor = torch.empty(LARGE.nbytes, dtype=torch.uint8, device="cuda")
        check_snapshot(comm, tensor, tensor.data_ptr(), stream.cuda_stream, lambda got: got.cpu())
    (got,) = swapped(comm.on_stream(stream), [tensor])
    assert (got.cpu() == 3).all()


def jax_arrays(comm):
    import jax

    def values(rank):
        small, large = HOST + rank, LARGE + rank
        return [large, small, small.astype(jax.numpy.bfloat16), small > 5, small[1, 2], small[:0]]

    peer = 1 - comm.rank
    got = swapped(comm, [jax.device_put(array) for array in values(comm.rank)])
    check_values(got, values(peer), np.asarray)
    assert all(array.devices() == {jax.devices("gpu")[0]} for array in got)
    assert swapped(comm, [jax.numpy.asarray(1.0)])[0].weak_type

    receiving, doomed = comm.irecv(source=peer), jax.device_put(LARGE) + comm.rank
    sending = comm.isend(doomed, peer)
    doomed.delete()
    sending.wait()
    check_values([receiving.wait()], [LARGE + peer], np.asarray)
    gpucomm.trim()  # what has arrived must not lie in scratch memory
    check_values(got, values(peer), np.asarray)


@needs("cupy", "numba")
def test_cupy_and_numba(comm):
    run_each(comm, cupy_arrays, numba_arrays)


@needs("torch", "jax")
def test_torch_and_jax(comm):
    run_each(comm, torch_tensors, jax_arrays)
