"""One thread's share of the soak. Its twins on the other ranks draw the same random numbers."""

from collections import Counter

import numpy as np
from mpi4py import MPI

import gpucomm
from gpucomm._mpi import originals
from tests.support import cuda
from tests.support.exporters import export

SLAB = 1 << 20
SMALL_SIZES = (1, 8, 100, 1000, 3360, 5000)
LARGE_SIZES = (65537, 150_000)
NOISE = np.random.default_rng(0).integers(0, 256, SLAB + 4096, np.uint8)


class Slab:
    """Memory that many messages share, so that one copy fills or checks them all."""

    def __init__(self, kind):
        self._host = np.empty(SLAB, np.uint8) if kind == "host" else None
        self._device = None if kind == "host" else cuda.Allocation(SLAB, kind)

    def part(self, offset, size):
        if self._device is None:
            return self._host[offset : offset + size]
        return export("cai", self._device.address + offset, size, np.uint8)

    def write(self, content):
        if self._device is None:
            self._host[: content.size] = content
        else:
            self._device.write(content)

    def read(self, size):
        return self._host[:size] if self._device is None else self._device.read(0, size)


def check(actual, expected):
    actual = actual.to_numpy() if isinstance(actual, gpucomm.DeviceArray) else actual
    assert np.array_equal(actual, expected), "wrong data"


class Worker:
    """Each kind of round returns how many operations it made: sends, receives and the like."""

    def __init__(self, comm, seed):
        cuda.use_device(0)
        self.comm = comm
        self.counts = Counter()
        self._random = np.random.default_rng(seed)
        self._stream = gpucomm.cuda.Stream()
        self._queued = comm.Dup_on_stream(self._stream)
        self._sources = {kind: Slab(kind) for kind in ("device", "pool", "vmm", "host")}
        self._pieces = cuda.Pieces(2)
        self._targets = {kind: Slab(kind) for kind in ("device", "host")}
        self._deck = []
        self._rounds = 0

    def round(self):
        cuda.use_device(0)
        if not self._deck:  # dealt, not drawn, so that a short warm-up meets every kind
            self._deck = [kind for kind, share in SHARES.items() for _ in range(share)]
            self._random.shuffle(self._deck)
        kind = self._deck.pop()
        self._rounds += 1
        self.counts[kind.__name__] += kind(self)

    def _pick(self, choices):
        return list(choices)[self._random.integers(len(choices))]

    def _neighbours(self, least_shift=0):
        shift = int(self._random.integers(least_shift, self.comm.size))
        return (self.comm.rank + shift) % self.comm.size, (self.comm.rank - shift) % self.comm.size

    def _content(self, rank, size):
        """What that rank sends in this round."""
        start = (self._rounds * self.comm.size + rank) % 4096
        return NOISE[start : start + size]

    def _array(self, size):
        return gpucomm.to_device(self._content(self.comm.rank, size))

    def _burst(self, small):
        """Tagged pairs of buffers that tile two slabs, and the slabs."""
        sizes = [*self._random.choice(SMALL_SIZES, small).tolist(), self._pick(LARGE_SIZES)]
        self._random.shuffle(sizes)
        source, target = self._pick(self._sources.values()), self._pick(self._targets.values())
        offsets = np.cumsum([0, *sizes]).tolist()
        pairs = [
            (tag % 3, source.part(offset, size), target.part(offset, size))
            for tag, (offset, size) in enumerate(zip(offsets, sizes, strict=False))
        ]
        return pairs, source, target, offsets[-1]

    def nonblocking(self):
        (to, of), (pairs, source, target, size) = self._neighbours(), self._burst(40)
        source.write(self._content(self.comm.rank, size))
        requests = [self.comm.Isend(sent, to, tag) for tag, sent, _ in pairs]
        requests += [self.comm.Irecv(received, of, tag) for tag, _, received in pairs]
        self._pick((originals.Request, MPI.Request)).Waitall(requests)
        check(target.read(size), self._content(of, size))
        return len(requests)

    def persistent(self):
        (to, of), (pairs, source, target, size) = self._neighbours(), self._burst(15)
        requests = [self.comm.Recv_init(received, of, tag) for tag, _, received in pairs]
        requests += [self.comm.Send_init(sent, to, tag) for tag, sent, _ in pairs]
        for _ in range(3):
            self._rounds += 1
            source.write(self._content(self.comm.rank, size))
            gpucomm.Prequest.Startall(requests)
            gpucomm.Request.Waitall(requests)
            check(target.read(size), self._content(of, size))
        for request in requests:
            request.Free()
        return 3 * len(requests)

    def probed(self):
        (to, of), (pairs, source, target, size) = self._neighbours(), self._burst(15)
        source.write(self._content(self.comm.rank, size))
        requests = [self.comm.Isend(sent, to, tag) for tag, sent, _ in pairs]
        for _, _, received in pairs:
            self.comm.Mprobe(of, MPI.ANY_TAG).Recv(received)
        gpucomm.Request.Waitall(requests)
        check(target.read(size), self._content(of, size))
        return 2 * len(pairs)

    def in_stream(self):
        """Also allocates and frees what peers map."""
        (to, of), size = self._neighbours(), self._pick(LARGE_SIZES)
        sent, received = self._array(size), gpucomm.empty(size, "uint8")
        self.comm.on_stream(self._stream).Sendrecv(sent, to, 0, received, of, 0)
        self._stream.synchronize()
        check(received, self._content(of, size))
        return 2

    def queued(self):
        """Messages and collectives that feed each other, with one synchronisation at the end."""
        (to, of), (pairs, source, target, size) = self._neighbours(), self._burst(15)
        comm, relay = self._queued, self._targets["device"]
        source.write(self._content(comm.rank, size))
        requests = [comm.Isend(sent, to, tag) for tag, sent, _ in pairs]
        requests += [comm.Irecv(received, of, tag) for tag, _, received in pairs]
        self._pick((originals.Request, MPI.Request)).Waitall(requests)
        total, strided = relay.part(SLAB // 2, size), gpucomm.empty((size, 2), "uint8")[:, 0]
        comm.Iallreduce(target.part(0, size), strided, MPI.BXOR).Wait()
        comm.Sendrecv(strided, to, 0, total, of, 0)
        comm.Bcast(total, self._pick(range(comm.size)))
        self._stream.synchronize()
        check(target.read(size), self._content(of, size))
        everyone = [self._content(rank, size) for rank in range(comm.size)]
        check(relay.read(SLAB // 2 + size)[SLAB // 2 :], np.bitwise_xor.reduce(everyone))
        return len(requests) + 4

    def strided(self):
        (to, of), rows = self._neighbours(), self._pick((16, 512, 70_000))
        sent = gpucomm.to_device(self._content(self.comm.rank, 8 * rows).reshape(rows, 8))
        received = gpucomm.empty((rows, 8), "uint8")
        column = MPI.BYTE.Create_vector(rows, 1, 8).Commit()
        requests = [self.comm.Irecv(received[:, index], of, 0) for index in range(8)]
        requests += [self.comm.Isend([sent, 1, column], to, 0)]
        requests += [self.comm.Isend(sent[:, index], to, 0) for index in range(1, 8)]
        column.Free()
        gpucomm.Request.Waitall(requests)
        check(received, self._content(of, 8 * rows).reshape(rows, 8))
        return len(requests)

    def objects(self):
        to, of = self._neighbours()
        arrays = [self._array(size) for size in (8, 1000, self._pick(LARGE_SIZES))]
        sent = [*({"array": array} for array in arrays), *range(9)]
        requests = [self.comm.isend(item, to) for item in sent]
        received = [self.comm.recv(source=of) for _ in sent]
        gpucomm.Request.waitall(requests)
        for item, array in zip(received, arrays, strict=False):
            check(item["array"], self._content(of, array.shape[0]))
        assert received[3:] == sent[3:]
        return 2 * len(sent)

    def sharing(self):
        (to, of), array = self._neighbours(), self._array(8000)
        exports = [gpucomm.share(array[start : start + 1000]) for start in range(0, 8000, 1000)]
        handles = self.comm.sendrecv([export.handle for export in exports], to, source=of)
        views = [handle.open() for handle in handles]
        check(np.concatenate([view.to_numpy() for view in views]), self._content(of, 8000))
        for view in views:
            view.close()
        self.comm.sendrecv(None, of, source=to)
        for offered in exports:
            offered.revoke()
            assert offered.wait_closed(60)
        return len(exports) + len(views)

    def collectives(self):
        comm, size = self.comm, self._pick((8, 1000, 1000, 4 * self._pick(LARGE_SIZES)))
        root, part = self._pick(range(comm.size)), size // comm.size
        everyone = np.stack([self._content(rank, size) for rank in range(comm.size)])
        # In every fourth round, one rank has host buffers.
        on_host = self._pick(range(4 * comm.size)) == comm.rank
        make = np.copy if on_host else gpucomm.to_device
        mine, spread, total, swapped, kept = (make(everyone[comm.rank]) for _ in range(5))
        gathered = make(np.zeros_like(everyone))
        persistent = comm.Allreduce_init(mine, kept, MPI.MAX)
        gpucomm.Prequest.Startall([persistent])
        requests = [comm.Ibcast(spread, root), comm.Ialltoall(mine, swapped)]
        requests += [comm.Iallgatherv(mine, [gathered, [size] * comm.size]), persistent]
        comm.Allreduce(MPI.IN_PLACE, total, MPI.BXOR)
        gpucomm.Request.Waitall(requests)
        persistent.Free()
        check(spread, everyone[root])
        check(swapped, everyone[:, comm.rank * part : (comm.rank + 1) * part].ravel())
        check(gathered, everyone)
        check(total, np.bitwise_xor.reduce(everyone))
        check(kept, everyone.max(axis=0))
        return 5

    def direct(self):
        """On buffers that stay mapped, one of them through a stand-in, and on a bundle."""
        comm, size = self.comm, self._pick((8, 5000, 4 * self._pick(LARGE_SIZES)))
        everyone = np.stack([self._content(rank, size) for rank in range(comm.size)])
        source, target = (
            self._sources[self._pick(("device", "pool", "vmm"))],
            self._targets["device"],
        )
        source.write(everyone[comm.rank])
        comm.Allreduce(source.part(0, size), target.part(0, size), MPI.BXOR)
        check(target.read(size), np.bitwise_xor.reduce(everyone))
        halves = [source.part(size // 2, size // 2), source.part(0, size // 2)]
        comm.Ialltoallv(gpucomm.bundle(halves), target.part(0, size)).Wait()
        blocks = np.roll(everyone, size // 2, 1).reshape(comm.size, comm.size, -1)
        check(target.read(size), blocks[:, comm.rank].ravel())
        return 2

    def changing_pieces(self):
        """A message, a collective and a tree, from VMM memory in which a piece is replaced."""
        (to, of), size, comm = self._neighbours(), 4 * self._pick(LARGE_SIZES), self.comm
        self._pieces.map(self._pick((0, 1)))
        cuda.write(address := self._pieces.start_of(1) - size // 2, self._content(comm.rank, size))
        array, target = export("cai", address, size, np.uint8), self._targets["device"]
        comm.Sendrecv(array, to, 0, target.part(0, size), of, 0)
        check(target.read(size), self._content(of, size))
        offered = gpucomm.share({"array": array, "rank": comm.rank}, opens=1)
        tree = comm.sendrecv(offered.handle, to, source=of).open()
        check(tree.pop("array"), self._content(tree["rank"], size))
        comm.Barrier()
        assert offered.wait_closed(60)
        comm.Bcast(array, root := self._pick(range(comm.size)))
        check(cuda.read(address, size), self._content(root, size))
        return 5

    def communicators(self):
        make = self._pick((self.comm.Dup, lambda: self.comm.Split(0, self.comm.rank)))
        (to, of), size, made = self._neighbours(), self._pick(LARGE_SIZES), make()
        array = self._array(size)
        made.Sendrecv_replace(array, to, 0, of, 0)
        made.Free()
        check(array, self._content(of, size))
        return 4


SHARES = {
    Worker.nonblocking: 14,
    Worker.persistent: 2,
    Worker.probed: 2,
    Worker.collectives: 3,
    Worker.direct: 2,
    Worker.in_stream: 1,
    Worker.queued: 4,
    Worker.strided: 1,
    Worker.objects: 1,
    Worker.sharing: 1,
    Worker.changing_pieces: 1,
    Worker.communicators: 1,
}
