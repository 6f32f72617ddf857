"""Caches that are described once, and whose pages then move by number."""

import array
import asyncio
import json
import pickle
import time

import numpy as np
import pytest

import kvferry
import wire
from peers import HOST, KIB, MIB, address, eventually, noise, on_each_path, over_tcp

# Keys and values, pages, tokens, heads, and the length of a head.
SHAPE = 2, 12, 4, 6, 8


def layer(seed, order=range(5), shape=SHAPE):
    """An array of `shape`, whose axes lie in memory in `order`."""
    values = np.random.default_rng(seed).integers(1, 1 << 15, [shape[it] for it in order], np.int16)
    return values.transpose(np.argsort(order))


@pytest.fixture
def pair(start_engine):
    def register(ours, theirs, **axes):
        axes = {"page_axis": 1, "head_axis": -2} | axes
        return [start_engine(HOST).register_cache(it, **axes) for it in (ours, theirs)]

    return register


@pytest.mark.parametrize("same_host", ["0", "1"])
def test_any_two_orders_of_axes_agree_with_numpy(pair, monkeypatch, same_host):
    monkeypatch.setenv("KVFERRY_SAME_HOST", same_host)
    rng = np.random.default_rng(0)
    for _ in range(25):
        ours, theirs = ([layer(rng, rng.permutation(5)) for _ in range(3)] for _ in range(2))
        # Every other page of a larger array.
        ours[0] = layer(rng, shape=(2, 24, 4, 6, 8))[:, ::2]
        cache, remote = pair(ours, theirs)
        pages, remote_pages = (rng.choice(12, 5, replace=False) for _ in range(2))
        first, count = rng.integers(3), rng.integers(1, 4)
        heads, remote_heads = slice(first, first + count), slice(2, 2 + count)
        selection = {"layers": [0, 2], "remote_layers": [1, 0], "heads": heads}
        expected = [[it.copy() for it in side] for side in (ours, theirs)]
        verb = rng.choice(["write", "read"])
        for here, there in (0, 1), (2, 0):
            for page, remote_page in zip(pages, remote_pages, strict=True):
                ends = expected[0][here][:, page, :, heads], expected[1][there][:, remote_page]
                ends = ends[0], ends[1][:, :, remote_heads]
                np.copyto(*(ends if verb == "read" else ends[::-1]))
        move = getattr(cache, verb)
        assert move(remote.layout, pages, remote_pages, remote_heads=remote_heads, **selection)
        assert np.array_equal([ours, theirs], expected)


@on_each_path
def test_layout_travels_to_another_process(engine, start_peer):
    peer, ours = start_peer(), [layer(seed) for seed in range(4)]
    layout = peer.run(f"""
        import kvferry, numpy, pickle
        assert engine.unregister_memory(base) == 0
        layers = numpy.frombuffer(memory, numpy.int16)[: 4 * {ours[0].size}].reshape(4, *{SHAPE})
        cache = kvferry.Engine(host).register_cache(dict(enumerate(layers)), page_axis=1)
        result = pickle.dumps(cache.layout).hex()
    """)
    layout = pickle.loads(bytes.fromhex(layout))
    assert kvferry.CacheLayout(bytes(layout)) == layout and len(bytes(layout)) < 400
    theirs = peer.memory.view(np.int16)[: 4 * ours[0].size].reshape(4, *SHAPE)
    with engine.register_cache(ours, page_axis=1) as cache:
        for pages in (
            [3, 1],
            np.array([4, 9, 2, 0], np.int32)[::2],
            range(2),
            array.array("Q", [7, 8]),
        ):
            cache.write(layout, pages, np.array([0, 11], np.uint8))
            assert np.array_equal(theirs[:, :, [0, 11]], np.array(ours)[:, :, list(pages)])
    assert not theirs[:, :, 1:11].any()


def test_heads_of_two_ranks_fill_one_cache(pair):
    whole = np.zeros(SHAPE, np.int16)
    halves = [layer(rank, (1, 0, 3, 2, 4), (2, 12, 4, 3, 8)) for rank in range(2)]
    cache, decode = pair(halves, [whole])
    for rank in range(2):
        heads = range(3 * rank, 3 * rank + 3)
        every = range(12)
        cache.write(
            decode.layout, every, every, layers=[rank], remote_layers=[0], remote_heads=heads
        )
    assert np.array_equal(whole, np.concatenate(halves, axis=3))


def test_layers_may_lie_among_each_other_or_in_a_managed_buffer(start_engine):
    engine, target = start_engine(HOST), start_engine(HOST)
    ours = noise(8 * 3 * KIB).reshape(8, 3, KIB).transpose(1, 0, 2)
    theirs = np.asarray(target.allocate(ours.nbytes)).reshape(ours.shape)
    with engine.register_cache(ours) as cache, target.register_cache(theirs) as remote:
        assert cache.write(remote.layout, range(8), range(8)) == "shared-memory"
    assert np.array_equal(ours, theirs)
    with pytest.raises(kvferry.RefusedError):
        target.read(engine.name, bytearray(1), address(ours))
    assert engine.write(target.name, b"still registered", address(theirs))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pages": [12]}, "our cache has 12 pages, and so no page 12"),
        ({"remote_pages": [12]}, "the peer's cache has 12 pages"),
        ({"pages": [-1]}, "integers from 0"),
        ({"pages": np.array([-1])}, "integers from 0"),
        ({"pages": np.array([[1]])}, "flat list"),
        ({"pages": np.array([0.5])}, "integers from 0"),
        ({"pages": [0, 1]}, "2 pages here and 1 there"),
        ({"pages": [0, 1], "remote_pages": [5, 5]}, "page 5 is a destination twice"),
        ({"layers": None}, "1 layers here and 2 there"),
        ({"layers": [1]}, "our cache has 1 layers"),
        ({"layers": [-1]}, "count from 0"),
        ({"remote_layers": [1]}, 'of "int16" here, and .* of "float16" there'),
        ({"heads": range(3)}, r"\[2, 4, 3, 8\] .* here, and \[2, 4, 6, 8\]"),
        ({"heads": range(4, 7)}, "has 6 heads"),
        ({"heads": range(0, 6, 2)}, "must be a range"),
    ],
)
def test_wrong_selection_is_named_and_moves_nothing(pair, change, cause):
    theirs = [np.zeros(SHAPE, dtype) for dtype in (np.int16, np.float16)]
    cache, remote = pair([layer(0)], theirs)
    with pytest.raises(kvferry.InvalidInputError, match=cause):
        cache.write(remote.layout, **{"pages": [0], "remote_pages": [0], "layers": [0]} | change)
    assert not np.any(theirs)


def test_heads_are_not_taken_for_tokens(start_engine):
    ours, theirs = (
        start_engine(HOST).register_cache([np.zeros((2, 4, 4))], head_axis=axis) for axis in (1, 2)
    )
    with pytest.raises(kvferry.InvalidInputError, match="heads on different axes"):
        ours.write(theirs.layout, [0], [0])
    ours.unregister()
    with pytest.raises(kvferry.NotRegisteredError):
        ours.write(theirs.layout, [0], [0])


def test_pages_move_within_one_cache_unless_they_overlap(engine):
    cache = engine.register_cache([values := np.arange(8).reshape(4, 2)])
    cache.write(cache.layout, [0, 2], [1, 3])
    assert values[:, 0].tolist() == [0, 0, 4, 4]
    with pytest.raises(kvferry.InvalidInputError, match="overlaps"):
        cache.write(cache.layout, [0, 1], [1, 2])


def test_unfit_tensors_and_layouts_are_refused(engine):
    repeated = np.lib.stride_tricks.as_strided(noise(8), (4, 8), (0, 1))
    for tensors, cause in [
        ([], "from 1 to"),
        ([layer(0), repeated], "tensor 1: .* share their memory"),
        ([layer(0)[::-1]], "reversed"),
        ([np.zeros((0, 2))], "empty"),
        ([b"bytes"], "no bytes"),
    ]:
        with pytest.raises(kvferry.InvalidInputError, match=cause):
            engine.register_cache(tensors)
    good = json.loads(bytes(engine.register_cache([layer(0)]).layout))
    for change, cause in [
        ({"version": 2, "layers": "other"}, "version 2"),
        ({"layers": [[0, 5]]}, "no format"),
        ({"layers": [[2**64 - 9, 0]]}, "tensor 0"),
        ({"formats": [good["formats"][0] | {"page_axis": 9}]}, "page axis"),
    ]:
        with pytest.raises(kvferry.InvalidInputError, match=cause):
            kvferry.CacheLayout(json.dumps(good | change).encode())


def test_layout_of_version_1_is_read():
    layout = kvferry.CacheLayout(
        b'{"version":1,"engine":"a:1","formats":[{"dtype":"bfloat16","element_len":2,'
        b'"shape":[9,4],"strides":[8,2],"page_axis":0,"head_axis":null}],"layers":[[4096,0]]}'
    )
    assert (layout.engine, layout.layer_count) == ("a:1", 1)


@over_tcp
def test_pattern_crosses_tcp_as_a_pattern(start_engine):
    ours, theirs = noise(64 * 512).reshape(64, 512, 1), np.zeros((64, 512, 1), np.uint8)
    engine, target = start_engine(HOST), start_engine(HOST)
    cache, layout = engine.register_cache(ours), bytes(target.register_cache(theirs).layout)
    descriptor = wire.descriptor_of(int(target.name.rpartition(":")[2]))
    with wire.relay(descriptor["tcp_data_port"]) as (data_port, sent):
        descriptor["tcp_data_port"] = int(data_port.rpartition(":")[2])
        with wire.MockTarget(descriptor=descriptor) as front:
            layout = kvferry.CacheLayout(layout.replace(target.name.encode(), front.name.encode()))
            cache.write(layout, range(512), range(511, -1, -1))
            engine.close()
    # A list would take 16 bytes for each block of one byte.
    assert np.array_equal(theirs, ours[:, ::-1]) and ours.size < len(sent[0]) < 4 * ours.size


def test_prepared_transfer_moves_the_latest_bytes_each_time(pair):
    ours, theirs = layer(0), layer(1)
    cache, remote = pair([ours], [theirs])
    prepared = cache.prepare_read(remote.layout, [1], [2])
    del cache
    for mark, start in enumerate([prepared.run, lambda: prepared.start().wait()] * 2):
        theirs[:, 2] = mark
        start()
        assert (ours[:, 1] == mark).all()


@on_each_path
def test_notification_follows_the_last_byte(engine, start_peer):
    peer, data = start_peer(), noise(48 * MIB)
    peer.start(f"""
        while not (notes := engine.get_notifies()): pass
        result = notes[0].name, notes[0].msg, memory.find(bytes(1), 0, {len(data)})
    """)
    engine.start_write(peer.name, data, peer.base, notify=("request", "done")).wait()
    assert peer.result() == ["request", "done", -1]
    with pytest.raises(kvferry.RefusedError):
        engine.write(peer.name, data, peer.base + 32 * MIB, notify="failed")
    assert engine.write(peer.name, b"", peer.base, notify="nothing to move") is None
    assert peer.eval("[it.name for it in engine.get_notifies()]") == ["nothing to move"]


@over_tcp
def test_timeout_of_one_call_replaces_the_engines(engine, impatient, peer):
    peer.freeze()
    for move in engine.read, lambda *it, **more: engine.start_read(*it, **more).wait():
        with pytest.raises(kvferry.TimedOutError, match="after 50"):
            move(peer.name, bytearray(1), peer.base, timeout=0.05)
    patient = impatient.start_read(peer.name, bytearray(1), peer.base, timeout=30)
    time.sleep(1)
    peer.thaw()
    patient.wait()


def test_notifications_can_be_waited_for(start_engine):
    engine, other = start_engine(HOST), start_engine(HOST)
    assert engine.notifications(timeout=0.01) == []
    other.start_write(engine.name, b"", 0, notify="first")
    assert [it.name for it in engine.notifications(timeout=20)] == ["first"]

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(engine.notifications_async(), 0.01)
        waiting = [asyncio.create_task(engine.notifications_async()) for _ in range(2)]
        await other.start_write(engine.name, b"", 0, notify=("second", "text"))
        [done], [left] = await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        assert done.result() == [kvferry.Notification(name="second", message="text")]
        engine.close()
        with pytest.raises(kvferry.ClosedError):
            await left

    asyncio.run(main())


@over_tcp
def test_transfers_are_futures_to_asyncio(engine, start_peer):
    quick, frozen = start_peer(), start_peer()
    frozen.freeze()

    def read(peer, offset=0):
        return engine.start_read(peer.name, bytearray(1), peer.base + offset)

    async def main():
        good, bad, stuck = transfers = read(quick), read(quick, -1), read(frozen)
        done, _ = await asyncio.wait(transfers, return_when=asyncio.FIRST_EXCEPTION)
        assert bad in done and isinstance(bad.exception(), kvferry.RefusedError)
        eventually(good.done)
        assert await asyncio.wait(transfers, timeout=0.05) == ({good, bad}, {stuck})
        assert good.result() is None and not stuck.done()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(stuck, 0)
        assert stuck.cancelled()
        both = asyncio.gather(read(quick), stuck := read(frozen))
        both.cancel()
        with pytest.raises(asyncio.CancelledError):
            await both
        assert stuck.cancelled() and await asyncio.gather(read(quick), read(quick)) == [None] * 2

    asyncio.run(main())
    late = read(frozen)
    assert not asyncio.run(asyncio.wait([late], timeout=0.01))[0]
    frozen.thaw()
    assert asyncio.run(asyncio.wait([late], timeout=20))[0] == {late}


def test_mooncake_api_takes_arrays(compat, peer):
    data, back = noise(4 * KIB), np.zeros(4 * KIB, np.uint8)
    offsets, lens = np.arange(4, dtype=np.uint64) * KIB, np.full(4, KIB, np.int64)
    there = array.array("Q", (peer.base + offsets)[::-1])
    assert (
        compat.batch_transfer_sync_write_arrays(peer.name, address(data) + offsets, there, lens)
        == 0
    )
    assert (
        compat.batch_transfer_sync_read_arrays(peer.name, address(back) + offsets, there, lens) == 0
    )
    assert np.array_equal(back, data) and np.array_equal(peer.memory[:KIB], data[-KIB:])
    assert compat.batch_transfer_sync_write_arrays(peer.name, offsets, there, lens[1:]) == -1
    for wrong in -lens, lens.astype(float):
        with pytest.raises(TypeError):
            compat.batch_transfer_sync_write_arrays(peer.name, offsets, there, wrong)
