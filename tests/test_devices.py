"""Transfers of device memory. scripts/device-check runs these on real hardware too."""

import numpy as np
import pytest

from devices import HARDWARE, TCP_ONLY, check_both_ways, check_conformance
from peers import HOST, KIB, MIB, noise

# PyTorch's allocator may give memory that cannot be shared.
STAGED = ["cross-memory", "shared-ring"] if HARDWARE else []
PLACES = [("device", "device"), ("device", "host"), ("host", "device")]


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
def test_conformance(start_device_peer, vendor, env):
    ends = [start_device_peer(vendor, env=env, index=index) for index in (0, 1)]
    paths = [check_conformance(ends, places) for places in PLACES]
    assert paths == (["tcp"] * 3 if env else ["device-ipc", "shared-ring", "shared-ring"])


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
def test_one_batch_mixes_host_and_device_memory(start_device_peer, vendor, env):
    initiator, target = ends = [start_device_peer(vendor, env=env) for _ in range(2)]
    # The first is not registered.
    ours = [initiator.eval(f"card.allocate({2 * MIB})"), initiator.device, initiator.base]
    theirs, size = [target.device, target.base], 8 * KIB
    pairs = [(ours[at % 3], theirs[at % 2], at * size) for at in range(240)]
    for is_write in True, False:
        contents = {}
        for end, starts in zip(ends, (ours, theirs), strict=True):
            for start in starts:
                contents[end, start] = noise(2 * MIB, len(contents) + is_write)
                end.put(start, contents[end, start])
        assert "Error" not in initiator.move(
            target, is_write, [(a + at, b + at, size) for a, b, at in pairs]
        )
        for here, there, at in pairs:
            near, far = contents[initiator, here], contents[target, there]
            source, destination = (near, far) if is_write else (far, near)
            destination[at : at + size] = source[at : at + size]
        assert all(
            np.array_equal(end.get(at, 2 * MIB), data) for (end, at), data in contents.items()
        )


def test_engine_copies_within_its_own_device(start_device_peer, vendor):
    peer, data = start_device_peer(vendor), noise(MIB)
    peer.put(peer.device, data)
    assert peer.move(peer, True, [(peer.device, peer.device + MIB, MIB)]) == "device-ipc"
    assert np.array_equal(peer.get(peer.device + MIB, MIB), data)


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
def test_engine_with_no_device_reaches_a_peers(start_device_peer, start_engine, vendor, env):
    engine, peer = start_engine(HOST), start_device_peer(vendor, env=env)
    data, back = noise(5 * MIB), np.zeros(5 * MIB, np.uint8)
    engine.write(peer.name, data, peer.device)
    assert np.array_equal(peer.get(peer.device, len(data)), data)
    engine.read(peer.name, back, peer.device)
    assert np.array_equal(back, data)


def test_threads_and_background_transfers_share_a_device(start_device_peer, vendor):
    initiator, target = [start_device_peer(vendor, env=env) for env in ({}, TCP_ONLY)]
    data, size = noise(16 * MIB), 256 * KIB
    initiator.put(initiator.device, data)
    assert (
        initiator.run(f"""
        from concurrent.futures import ThreadPoolExecutor
        def write(at):
            call = {target.name!r}, [{initiator.device} + at], [{target.device} + at], [{size}]
            if at % {2 * size}:
                return engine.batch_transfer_sync_write(*call)
            return engine.get_batch_transfer_status([engine.batch_transfer_async_write(*call)])
        result = list(ThreadPoolExecutor(24).map(write, range(0, {len(data)}, {size})))
    """)
        == [0] * 64
    )
    assert np.array_equal(target.get(target.device, len(data)), data)


def test_native_api_takes_tensors(start_device_peer, vendor):
    initiator, target = [start_device_peer(vendor) for _ in range(2)]
    target.memory[:MIB], initiator.memory[:MIB] = 0, noise(MIB)
    start = f"""
        tensor, copy_out = card.tensor(base, {MIB})
        ours = kvferry.Engine({HOST!r}, protocol=protocol)
    """
    target.run(start)
    name, address = target.eval("ours.name, ours.register(tensor).address")
    initiator.run(start)
    assert initiator.eval(f"ours.write({name!r}, tensor, {address})") in ["device-ipc", *STAGED]
    target.run("copy_out(base); ours.close()")
    assert np.array_equal(target.memory[:MIB], noise(MIB))
    initiator.run(f"""
        other, copy_out = card.tensor(base + {MIB}, {MIB})
        with kvferry.Store(segment="16MB", engine=ours) as store:
            store.put("key", [b"header", tensor])
            assert store.get_into("key", [bytearray(6), other]) == {MIB + 6}
        copy_out(base + {MIB})
        ours.close()
    """)
    assert np.array_equal(initiator.memory[MIB : 2 * MIB], noise(MIB))


def test_prefill_hands_layers_to_decode(start_device_peer, vendor):
    """As vLLM-Ascend does: a region for each layer, and a batch of pages from all of them."""
    ends = [start_device_peer(vendor) for _ in range(2)]
    layers, page = (
        [[end.eval(f"card.allocate({2 * MIB})") for _ in range(8)] for end in ends],
        32 * KIB,
    )
    for end, starts in zip(ends, layers, strict=True):
        for seed, start in enumerate(starts):
            assert end.call("register_memory", start, 2 * MIB) == 0
            end.put(start, noise(2 * MIB, seed) * (end is ends[1]))
    lists = [[start + at * page for at in (9, 2, 40) for start in starts] for starts in layers]
    assert ends[0].call("batch_transfer_sync_read", ends[1].name, *lists, [page] * 24) == 0
    for seed, start in enumerate(layers[0]):
        wanted = np.isin(np.arange(2 * MIB) // page, (9, 2, 40))
        assert np.array_equal(ends[0].get(start, 2 * MIB), noise(2 * MIB, seed) * wanted)


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
def test_store_takes_device_pointers_as_vllm_ascend_gives_them(
    start_device_peer, master, vendor, env
):
    """One shares its engine with the store. The other's store starts its own."""
    writer, reader = ends = [start_device_peer(vendor, env=env, index=index) for index in (0, 1)]
    setups = ["name, *settings, engine.get_engine()", f"'{HOST}:8797:npu_7', *settings"]
    for end, setup in zip(ends, setups, strict=True):
        end.run(f"""
            from mooncake.store import MooncakeDistributedStore, ReplicateConfig
            name, store = {end.name!r}, MooncakeDistributedStore()
            settings = "P2PHANDSHAKE", {32 * MIB}, {MIB}, protocol, "", {master.address!r}
            assert store.setup({setup}) == 0
        """)
    assert reader.eval(f"store.register_buffer({reader.device}, {reader.nbytes})") == 0
    data, size, keys = noise(8 * MIB), 64 * KIB, [f"block{at}" for at in range(16)]
    writer.put(writer.device, data)

    def parts(end):
        starts = [[end.device + layer * MIB + at * size for layer in range(8)] for at in range(16)]
        return starts, [[size] * 8] * 16

    starts, sizes = parts(writer)
    assert (
        writer.run(f"""
        config = ReplicateConfig()
        config.preferred_segment, config.prefer_alloc_in_same_node = name, True
        result = store.batch_put_from_multi_buffers({keys[:7]}, {starts[:7]}, {sizes[:7]}, config)
        result += store.batch_put_from_multi_buffers({keys[7:15]}, {starts[7:15]}, {sizes[7:15]})
        result += store.batch_put_from_ascend({keys[15]!r}, {starts[15]}, {sizes[15]})
    """)
        == [0] * 16
    )
    starts, sizes = parts(reader)
    assert reader.eval(f"store.batch_is_exist({keys})") == [1] * 16
    assert (
        reader.run(f"""
        result = store.batch_get_into_multi_buffers({keys[:15]}, {starts[:15]}, {sizes[:15]}, True)
        result += store.batch_get_into_ascend({keys[15]!r}, {starts[15]}, {sizes[15]})
    """)
        == [8 * size] * 16
    )
    assert np.array_equal(reader.get(reader.device, len(data)), data)
    assert reader.eval(f"store.put_from('odd', {reader.device + 3}, 1001)") == 0
    assert writer.eval(f"store.get_into('odd', {writer.device + 8 * MIB}, 2000)") == 1001
    assert np.array_equal(writer.get(writer.device + 8 * MIB, 1001), data[3:1004])
    for end in ends:
        end.run("store.close()")


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
def test_whole_allocations_that_lie_end_to_end(start_device_peer, vendor, env):
    ends = [start_device_peer(vendor, env=env) for _ in range(2)]
    pairs = [[end.eval(f"card.allocate({2 * MIB})") for _ in range(2)] for end in ends]
    assert ends[1].call("batch_register_memory", pairs[1], [2 * MIB] * 2) == 0
    data = noise(2 * MIB)
    for here, is_write in (pairs[0], True), (pairs[0], False), ([ends[0].base] * 2, True):
        ends[0].put(here[1], data)
        seam = [
            (here[0] + 2 * MIB - KIB, pairs[1][0] + 2 * MIB - KIB, KIB),
            (here[1], pairs[1][1], KIB),
        ]
        assert "Error" not in ends[0].move(ends[1], is_write, seam)
        assert np.array_equal(ends[1].get(pairs[1][1], KIB), data[:KIB])


def test_token_guards_the_desk_too(start_device_peer, vendor):
    ends = [start_device_peer(vendor, env={"KVFERRY_TOKEN": "a secret of ours"}) for _ in range(2)]
    assert check_both_ways(ends) == "device-ipc"
