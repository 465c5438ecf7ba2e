"""Many arrays under one handle, exports that count their opens, and views that are passed on."""

import collections
import enum
import time

import numpy as np
import pytest

import gpucomm
from gpucomm._sharing import tree
from tests.sharing.arrays import LAYOUTS, Foreign, numbered
from tests.support import cuda, exporters
from tests.support.messages import held

ON_HOST = """
def on_host(node):
    if isinstance(node, gpucomm.DeviceArray):
        return node.to_numpy().tolist()
    if isinstance(node, dict):
        return {key: on_host(item) for key, item in node.items()}
    return type(node)(map(on_host, node)) if isinstance(node, list | tuple) else node
"""
PLAIN = [
    *(None, True, False, 0, -1, 10**5000, 1.5, -0.0, float("inf"), 2 - 3j, b"", b"\0\xff"),
    *("", "array", "é\n\ud800😀", ["array", 0], ("int", "7"), {}, [], ()),
    {1: 2, (1, "a"): None, b"k": 1.0, None: [{}], 2.5: ()},
]


def opened(consumer, export):
    consumer.run(ON_HOST)
    return consumer.run("on_host(handle.open())", handle=export.handle)


@pytest.mark.parametrize("copy", [False, True])
def test_a_tree_arrives_with_its_shape_and_its_plain_values(consumer, copy):
    whole = numbered()
    arrays = {name: Foreign(whole, make(whole)) for name, make in LAYOUTS.items()}
    sent = {"arrays": arrays, "plain": PLAIN, "nest": [(gpucomm.empty((0, 3), "f4"), [1])]}
    with gpucomm.share(sent, copy=copy) as export:
        assert len(bytes(export.handle)) == 60
        arrived = opened(consumer, export)
    assert list(arrived) == list(sent) and arrived["nest"] == [([], [1])]
    assert arrived["arrays"] == {name: make(whole).tolist() for name, make in LAYOUTS.items()}
    assert arrived["plain"] == PLAIN
    assert list(map(type, arrived["plain"])) == list(map(type, PLAIN))


def test_subclasses_and_numpys_numbers_arrive_as_the_plain_types(consumer):
    point, level = collections.namedtuple("Point", "x y"), enum.IntEnum("Level", "LOW")
    sent = collections.OrderedDict(b=point(np.float32(0.5), np.int64(3)), a=[level.LOW, np.True_])
    with gpucomm.share([sent, float("nan"), np.str_("text"), np.float64(2)]) as export:
        assert (
            repr(opened(consumer, export)) == "[{'b': (0.5, 3), 'a': [1, True]}, nan, 'text', 2.0]"
        )


@pytest.mark.parametrize("copy", [False, True])
def test_tied_arrays_stay_tied(consumer, copy):
    base, other = (
        gpucomm.to_device(np.zeros((6, 8), "i4")),
        gpucomm.to_device(np.ones((6, 8), "i4")),
    )
    sent = {"a": base, "same": base, "alias": base[...], "rows": base[2:], "column": base[:, 3]}
    sent |= {"even": other[::2, ::2], "again": other[::2, ::2], "top": other[0, ::4]}
    with gpucomm.share(sent, copy=copy) as export:
        consumer.run("views = handle.open()", handle=export.handle)
    assert consumer.run("views['same'] is views['a']")
    consumer.run("views['a'][...] = np.arange(48).reshape(6, 8); views['even'][0, 2] = 7")
    arrived = consumer.run("{name: view.to_numpy() for name, view in views.items()}")
    expected = np.arange(48).reshape(6, 8)
    for name, part in (("alias", expected), ("rows", expected[2:]), ("column", expected[:, 3])):
        assert np.array_equal(arrived[name], part)
    assert arrived["again"][0].tolist() == [1, 1, 7, 1] and arrived["top"].tolist() == [1, 7]
    assert base.to_numpy().any() != copy


def test_a_copy_of_a_tree_is_one_allocation_with_only_its_elements():
    whole = gpucomm.to_device(np.arange(1, 65, dtype="i4").reshape(8, 8))
    sent = [whole[:, 0], whole[:, 2], gpucomm.to_device(np.full(3, 100, "i4"))]
    with gpucomm.share(sent, copy=True) as export:
        (block,) = {(i.base, i.size) for i in map(gpucomm.pointer_info, export.handle.open())}
        reachable = set(cuda.read(*block).view("i4").tolist())
    assert reachable == {0, 100, *range(1, 65, 8), *range(3, 65, 8)}


def test_two_thousand_arrays_take_one_exchange_and_one_mapping_each_allocation(
    new_peer, monkeypatch
):
    blocks = [gpucomm.to_device(np.arange(1000 * 300).reshape(1000, 300) + n) for n in range(2)]
    sent = {f"layers.{n}.weight": blocks[n % 2][n // 2] for n in range(2000)}
    peer, requests = new_peer(), []
    with gpucomm.share(sent) as export:
        cuda.synchronize()
        answer = export._offer.listener.answer
        monkeypatch.setattr(
            export._offer.listener, "answer", lambda *asked: requests.append(1) or answer(*asked)
        )
        peer.run("views = handle.open(); again = handle.open()", handle=export.handle)
    assert len(requests) == 1
    assert peer.run("gpucomm.stats()['ipc_cache']['opens']") == 2
    firsts = peer.run("[int(view[0].to_numpy()) for view in again.values()]")
    assert firsts == [300 * (n // 2) + n % 2 for n in range(2000)]
    peer.run("kept = views.popitem()[1]; del views, again")
    assert not export.wait_closed(0)
    peer.run("kept.close()")
    assert export.wait_closed(20)


def test_a_long_description_needs_a_descriptor_at_each_end_and_leaves_none(new_peer):
    exporter, peer = new_peer(), new_peer()
    for each in (exporter, peer):
        each.run("from tests.vmm.memory import descriptors, spare_descriptors")
    exporter.run("export = gpucomm.share(['x' * 100_000])")
    peer.run("import multiprocessing.util", handle=exporter.run("export.handle"))
    with pytest.raises(gpucomm.SharingError, match="Too many open files"):
        peer.run("with spare_descriptors(0): handle.open()")
    peer.run("handle.open()")
    before = exporter.run("descriptors()"), peer.run("descriptors()")
    with pytest.raises(gpucomm.SharingError, match="ulimit -n"):
        peer.run("with spare_descriptors(0): handle.open()")
    exporter.run("(hoard := spare_descriptors(0)).__enter__()")
    with pytest.raises(gpucomm.SharingError, match="Too many open files"):
        peer.run("handle.open()")
    exporter.run("hoard.__exit__(None, None, None)")
    assert peer.run("{len(handle.open()[0]) for _ in range(20)}") == {100_000}
    assert exporter.run("export.wait_closed(20)")
    assert (exporter.run("descriptors()"), peer.run("descriptors()")) == before


def test_an_open_comes_after_every_arrays_stream(consumer):
    streams = [cuda.Stream() for _ in range(3)]
    arrays = [Foreign(np.zeros(100, "u1"), stream=stream) for stream in streams]
    with held(streams[1]):
        for number, (stream, array) in enumerate(zip(streams, arrays, strict=True)):
            stream.fill(array.memory.address, number + 1, 100)
        export = gpucomm.share(arrays, opens=1)
        consumer.start("[set(view.to_numpy()) for view in handle.open()]", handle=export.handle)
        time.sleep(0.1)
    assert consumer.result() == [{1}, {2}, {3}]


@pytest.mark.emulator  # for its second GPU
@pytest.mark.parametrize("copy", [False, True])
def test_a_tree_on_two_gpus(consumer, copy):
    sent = [gpucomm.to_device([device], device=device) for device in (1, 0, 1)]
    with gpucomm.share(sent, copy=copy) as export:
        found = consumer.run(
            "[(v.device, *v.to_numpy()) for v in handle.open()]", handle=export.handle
        )
    assert found == [(1, 1), (0, 0), (1, 1)]


def test_an_error_says_where_in_the_tree():
    fine, pool = gpucomm.empty(1, "u1"), Foreign(np.zeros(4), kind="pool")
    for leaf, error, cause in (
        (np.zeros(2), gpucomm.BufferTypeError, "host memory"),
        ({1, 2}, gpucomm.BufferTypeError, "'set' is not an array"),
        (pool, gpucomm.BufferAccessError, "pool memory"),
        (np.timedelta64(5, "ns"), gpucomm.BufferTypeError, ""),
        (np.longdouble(1) / 3, gpucomm.BufferTypeError, ""),
    ):
        with pytest.raises(error, match=rf"^tree\['state'\]\[7\]\[1\]: .*{cause}"):
            gpucomm.share({"w": fine, "state": {7: (fine, leaf)}})
    with pytest.raises(gpucomm.BufferValueError, match=r"the tree's key .* is a DeviceArray"):
        gpucomm.share({(1, fine): 2})


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def test_the_limits(consumer):
    for largest in (nested(tree.MAX_DEPTH), [None] * (tree.MAX_ITEMS - 1)):
        with gpucomm.share(largest) as export:
            assert consumer.run("handle.open()", handle=export.handle) == largest
    cycle, doubling = [], []
    cycle.append({"self": cycle})
    for _ in range(60):
        doubling = [doubling, doubling]
    for beyond, cause in (
        (nested(tree.MAX_DEPTH + 1), "over 64 levels"),
        (cycle, "contains itself"),
        ([None] * tree.MAX_ITEMS, "over 100,000 items"),
        (doubling, "over 100,000 items"),
        ([bytes(1 << 20)] * 50_000, "over 64 MiB"),
        (["\0" * (11 << 20)], "over 64 MiB"),
    ):
        with pytest.raises(gpucomm.BufferValueError, match=cause):
            gpucomm.share(beyond)


def test_an_export_revokes_itself_after_so_many_processes(consumer, new_peer):
    array, other = gpucomm.to_device([5]), gpucomm.share(gpucomm.empty(1, "u1"))
    export, second = gpucomm.share(array, opens=np.int64(2)), new_peer()
    for _ in range(3):
        consumer.run("handle.open().close(); view = handle.open()", handle=export.handle)
    assert "on offer" in repr(export)
    second.run(
        "held = other.open(); view = handle.open()", handle=export.handle, other=other.handle
    )
    for opener in (second, consumer):
        with pytest.raises(gpucomm.RevokedHandleError):
            opener.run("handle.open()")
        assert opener.run("view.to_numpy().tolist()") == [5]
    with pytest.raises(gpucomm.RevokedHandleError):
        export.handle.open()
    second.run("other.open().close()")
    other.revoke()
    with pytest.raises(gpucomm.RevokedHandleError):
        second.run("other.open()")
    assert not export.wait_closed(0)
    for opener in (second, consumer):
        opener.run("view.close()")
    assert export.wait_closed(20)


def test_the_exporter_counts_as_one_and_opens_is_checked():
    handle = gpucomm.share({"step": 3}, opens=1).handle
    assert handle.open() == {"step": 3}
    with pytest.raises(gpucomm.RevokedHandleError):
        handle.open()
    for opens, error in ((0, ValueError), (-1, ValueError), (1.0, TypeError), (True, TypeError)):
        with pytest.raises(error, match="opens must be"):
            gpucomm.share({}, opens=opens)


@pytest.mark.parametrize("kind", ["device", "vmm"])
def test_a_slice_of_a_view_is_shared_again_without_a_copy(consumer, new_peer, kind):
    array, middle = Foreign(np.arange(10), kind=kind), new_peer()
    with gpucomm.share(array) as export:
        middle.run("second = gpucomm.share(handle.open()[2:8:2])", handle=export.handle)
    with middle.run("second.handle").open() as back_home:
        assert back_home.address == array.memory.address + 16
    consumer.run("view = handle.open(); view[1] = -1", handle=middle.run("second.handle"))
    assert consumer.run("view.to_numpy().tolist(), view.exporter_alive()") == ([2, -1, 6], True)
    assert array.memory.read().view("i8")[4] == -1
    middle.run("second.revoke()")
    assert not export.wait_closed(0)
    consumer.run("view.close()")
    assert export.wait_closed(20)


def test_a_view_that_was_passed_on_knows_when_its_owner_ends(new_peer):
    owner, middle, last = new_peer(), new_peer(), new_peer()
    handle = owner.run("gpucomm.share(gpucomm.empty(8, 'u1')).handle")
    handle = middle.run("gpucomm.share({'part': handle.open()[4:]}).handle", handle=handle)
    assert last.run("(view := handle.open()['part']).exporter_alive()", handle=handle)
    owner.kill()
    assert not last.run("view.exporter_alive()")


def test_a_view_of_a_jax_array_is_given_to_jax(consumer):
    """JAX asks for no version of DLPack, and so for a capsule that cannot say read-only."""
    with cuda.Allocation(64) as memory:
        with gpucomm.share(exporters.export("jax", memory.address, 16, np.float32)) as export:
            consumer.run("view = handle.open()[4:]", handle=export.handle)
        assert consumer.run("view.readonly")
        assert '"dltensor"' in consumer.run("repr(view.__dlpack__(stream=cuda.Stream().handle))")
        consumer.run("view.close()")
