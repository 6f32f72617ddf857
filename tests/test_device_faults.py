"""Older and failing runtimes, and peers that die or freeze, on the simulator."""

import struct

import numpy as np
import pytest

import wire
from devices import TCP_ONLY, check_blocks, check_both_ways, prepared
from peers import HOST, KIB, MIB, eventually, noise

IMPATIENT = {"KVFERRY_TIMEOUT": "0.5"}
COPYING = {
    "npu": ("aclrtMemcpyBatch", "aclrtHostRegisterV2"),
    "cuda": ("cuMemcpyBatchAsync",),
}
SHARING = (
    "aclrtDeviceGetBareTgid",
    "aclrtIpcMemGetExportKey",
    "aclrtIpcMemSetImportPid",
    "aclrtIpcMemImportByKey",
)
SHARING_CHUNKS = (
    "aclrtMemRetainAllocationHandle",
    "aclrtMemExportToShareableHandle",
    "aclrtMemSetPidToShareableHandle",
    "aclrtMemImportFromShareableHandle",
    "aclrtReserveMemAddress",
    "aclrtMapMem",
)
OTHERS = (
    "aclrtMemGetAddressRange",
    "aclrtHostUnregister",
    "aclrtIpcMemClose",
    "aclmdlRICaptureThreadExchangeMode",
)


@pytest.fixture
def start_pair(start_device_peer, vendor):
    def start(*settings, **options):
        return [start_device_peer(vendor, *settings, index=index, **options) for index in (0, 1)]

    return start


def whole(initiator, target, place="device"):
    return [(initiator.start_of(place), target.device, 8 * MIB)]


def test_host_cannot_read_the_memory(start_device_peer, vendor):
    peer = start_device_peer(vendor)
    assert peer.eval(f"list(engine.read_bytes_from_buffer({peer.device}, 1))") == []


def test_small_blocks_are_gathered_into_a_bounded_ring(start_pair):
    ends = start_pair(env=TCP_ONLY)
    check_both_ways(ends, size=1152, count=8192)
    for counts in (end.counts() for end in ends):
        assert 0 < counts["batches"] + counts["queued_singles"] <= 64 or 0 < counts["entries"] <= 64
        assert counts["pageable"] == 0
    blocks = [(ends[0].device, ends[1].device, 16 * MIB)] * 16
    assert ends[0].move(ends[1], True, blocks) == "tcp"
    assert all(end.counts()["pinned_peak"] <= 4 * 16 * MIB for end in ends)


def test_network_goes_on_while_the_device_copies(start_pair):
    initiator, target = start_pair(env=TCP_ONLY)
    initiator.set("stall")
    initiator.run(f"""
        blocks = kvferry._native.Blocks([{initiator.device}], [{target.base}], [{6 * MIB}])
        transfer = native.spawn(kvferry._native.Prepared({target.name!r}, False, blocks), None)
    """)
    eventually(lambda: target.eval("native.stats()[2]") == 6 * MIB)
    assert not initiator.eval("transfer.done()")
    initiator.run("card.set(''); transfer.wait()")


def test_runtime_without_its_optional_functions(start_pair, vendor):
    missing = (
        *COPYING[vendor],
        *SHARING,
        *SHARING_CHUNKS,
        *OTHERS,
        "cuMemGetHandleForAddressRange",
    )
    ends = start_pair(missing=missing)
    assert check_both_ways(ends) == ("cross-memory" if vendor == "npu" else "device-ipc")
    assert check_both_ways(ends, [ends[0].base, ends[1].device]) == "cross-memory"
    assert ends[1].counts()["batches"] == 0


def test_each_copying_function_may_be_unsupported(start_pair, vendor):
    ends = start_pair(f"deny:{COPYING[vendor][-1]}")
    for function in COPYING[vendor]:
        for end in ends:
            end.set(f"deny:{function}")
        for starts in [ends[0].base, ends[1].device], [ends[0].device, ends[1].base]:
            assert check_both_ways(ends, starts) == "cross-memory"
    assert ends[1].counts()["pageable"] == 0


@pytest.mark.parametrize(
    ("vendor", "settings"),
    [("npu", f"deny:{function}") for function in SHARING]
    + [("npu", f"expandable deny:{function}") for function in SHARING_CHUNKS]
    + [
        ("npu", "expandable sleepy"),
        ("cuda", "expandable"),
        ("cuda", "fail:cuIpcOpenMemHandle_v2"),
    ],
)
def test_memory_that_cannot_be_shared_is_staged_with_one_warning(start_pair, settings, capfd):
    assert check_both_ways(start_pair(settings)) == "cross-memory"
    assert capfd.readouterr().err.count("through host memory, which is slower") == 1


@pytest.mark.parametrize("vendor", ["npu"])
def test_expandable_segments_are_shared_by_their_chunks(start_pair, capfd):
    """The two regions have a chunk in common, which ACL exports and imports only once."""
    initiator, target = ends = start_pair("expandable")
    starts = [target.device, target.device + 7 * MIB]
    assert target.call("unregister_memory", target.device) == 0
    assert target.call("batch_register_memory", starts, [7 * MIB, 9 * MIB]) == 0
    assert {check_both_ways(ends, [initiator.device, it], count=200) for it in starts} == {
        "device-ipc"
    }
    assert initiator.counts()["imports"] == 8
    assert target.call("unregister_memory", starts[0]) == 0
    assert check_both_ways(ends, [initiator.device, starts[1]]) == "device-ipc"
    assert target.call("register_memory", starts[0], 7 * MIB) == 0
    assert check_both_ways(ends, count=200) == "device-ipc"
    assert [end.counts()["staged_bytes"] for end in ends] == [0, 0]
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("vendor", ["npu"])
def test_short_blocks_take_the_true_batch_and_long_ones_are_queued(start_pair):
    ends = start_pair(env=TCP_ONLY)
    check_both_ways(ends, size=1153, count=4000, gap=1)
    assert all(end.counts()["batches"] > 0 == end.counts()["queued_singles"] for end in ends)
    before = [end.counts()["batches"] for end in ends]
    check_both_ways(ends, size=MIB, count=8)
    assert [end.counts()["batches"] for end in ends] == before


@pytest.mark.parametrize("vendor", ["npu"])
def test_cann_8_shares_only_regions_that_start_at_a_page(start_pair):
    initiator, target = ends = start_pair(missing=("aclrtMemGetAddressRange",))
    assert check_both_ways(ends) == "device-ipc"
    start = target.eval(f"card.allocate({4 * MIB}, is_huge=False)")
    assert target.call("register_memory", start, 4 * MIB) == 0
    assert check_both_ways(ends, [initiator.device, start]) == "cross-memory"


@pytest.mark.parametrize("settings", ["shy", "blind"])
@pytest.mark.parametrize("vendor", ["npu"])
def test_location_stands_in_for_a_query_that_fails(start_pair, settings):
    ends = start_pair(settings, env=TCP_ONLY)
    assert check_both_ways(ends) == check_both_ways(ends, [end.base for end in ends]) == "tcp"


@pytest.mark.parametrize("vendor", ["npu"])
def test_batch_that_is_refused_is_made_one_by_one(start_pair):
    ends = start_pair("shy deny:aclrtHostRegisterV2")
    assert check_both_ways(ends, [ends[0].base, ends[1].device]) == "cross-memory"


def test_location_of_an_npu_needs_acl(compat, capfd):
    assert compat.register_memory(4096, 8, "npu:0") == -1
    assert '"ascend"' in capfd.readouterr().err


def test_tensor_that_would_move_wrongly_is_refused(start_device_peer):
    peer = start_device_peer("npu")
    attempt = f"cards.attempt(lambda: kvferry.Engine({HOST!r}).register(tensor))"
    peer.run("tensor, _ = card.tensor(base, 8); tensor.format = 29")
    assert "tiled format" in peer.eval(attempt)
    peer.run("tensor.start = base")
    assert "cannot reach" in peer.eval(attempt)


@pytest.mark.parametrize("vendor", ["npu"])
def test_peers_let_go_before_torch_npu_shuts_down(start_pair):
    target = (ends := start_pair())[1]
    target.run(f"""
        import atexit
        atexit.register(card.close)
        sys.modules["torch_npu"] = "imported after the engine started"
        assert engine.register_memory(card.allocate({MIB}), {MIB}) == 0
    """)
    assert check_both_ways(ends) == "device-ipc"
    target.process.stdin.close()
    assert target.process.wait(20) == 0


@pytest.mark.parametrize("vendor", ["cuda"])
def test_write_that_was_given_up_does_not_land_over_its_retry(start_pair):
    initiator, target = start_pair(env=TCP_ONLY)
    write = prepared(target, True, [initiator.base], [target.device], [KIB])
    target.set("straggle")
    initiator.memory[:KIB] = 1
    initiator.run(f"transfer = native.spawn({write}, None)")
    eventually(lambda: target.counts()["waiting"])
    initiator.run("transfer.cancel()")
    # A first retry, which waits behind that copy and is given up too.
    initiator.memory[:KIB] = 3
    initiator.run(f"transfer = native.spawn({write}, None)")
    initiator.run("__import__('time').sleep(0.1); transfer.cancel()")
    initiator.memory[:KIB] = 2
    target.run("__import__('threading').Timer(0.3, card.set, ['']).start()")
    assert initiator.move(target, True, [(initiator.base, target.device, KIB)]) == "tcp"
    eventually(lambda: not target.counts()["waiting"])
    assert (target.get(target.device, KIB) == 2).all()


@pytest.mark.parametrize("vendor", ["cuda"])
def test_child_forked_in_mid_copy_gets_an_error(start_pair):
    initiator, target = start_pair()
    initiator.run("""
        import signal, threading
        def fork(*_):
            global child
            child = os.fork()
        signal.signal(signal.SIGALRM, fork)
        card.set("stall")
        threading.Timer(0.6, card.set, [""]).start()
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    """)
    assert initiator.run(f"""
        code = engine.transfer_sync_write({target.name!r}, {initiator.device}, {target.base}, 64)
        if not child:
            os._exit(-code)
        result = code, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """) == [0, 1]


@pytest.mark.parametrize(("name", "is_selected"), [(f"{HOST}:9000:npu_7", True), (HOST, False)])
def test_name_of_an_npu_selects_acl(simulator, start_peer, name, is_selected):
    env = {"LD_LIBRARY_PATH": str(simulator.build("npu").parent)}
    peer = start_peer(host=name, env=env, nbytes=MIB)
    assert ("desk_versions" in wire.descriptor_of(peer.port)["kvferry"]) == is_selected


def test_host_memory_moves_where_there_is_no_device(simulator, start_peer, engine, vendor, capfd):
    env = {"LD_LIBRARY_PATH": str(simulator.build(vendor).parent), "SIM_SETTINGS": "no_devices"}
    peer = start_peer(env=env, transport=("ascend" if vendor == "npu" else "tcp", ""))
    peer.memory[:8] = 5
    with engine.register(ours := np.zeros(8, np.uint8)) as region:
        assert peer.call("transfer_sync_write", engine.name, peer.base, region.address, 8) == 0
    assert (ours == 5).all() and capfd.readouterr().err == ""


def test_copies_go_on_while_a_graph_is_captured(start_pair):
    initiator, target = ends = start_pair(env=TCP_ONLY)
    initiator.put(initiator.device, noise(MIB))
    for settings in "capture", "":
        for end in ends:
            end.set(settings)
        if settings:
            blocks = [
                (initiator.device + at, target.device + at, n)
                for at, n in ((0, 65), (65, MIB - 65))
            ]
            assert initiator.move(target, True, blocks) == "tcp"
    assert np.array_equal(target.get(target.device, MIB), noise(MIB))


def test_two_devices_of_one_process_share_a_batch(start_pair):
    initiator, target = ends = start_pair()
    others = [
        end.eval(f"card.allocate({2 * MIB}, {index})")
        for end, index in zip(ends, (1, 0), strict=True)
    ]
    assert target.call("register_memory", others[1], 2 * MIB) == 0
    initiator.put(initiator.device, noise(MIB, 1))
    initiator.put(others[0], noise(MIB, 2), index=1)
    initiator.put(initiator.base, noise(MIB, 3))
    places = [
        (initiator.device, others[1]),
        (others[0], target.device),
        (initiator.base, others[1] + MIB),
    ]
    assert initiator.move(target, True, [(*pair, MIB) for pair in places]) == "cross-memory"
    assert np.array_equal(
        target.get(others[1], 2 * MIB, index=0), np.append(noise(MIB, 1), noise(MIB, 3))
    )
    assert np.array_equal(target.get(target.device, MIB), noise(MIB, 2))


def test_region_beyond_the_allocation_is_refused(start_device_peer, vendor, capfd):
    peer = start_device_peer(vendor)
    assert peer.call("register_memory", peer.eval(f"card.allocate({MIB})"), MIB + 1) == -1
    assert "beyond the device's memory" in capfd.readouterr().err


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
def test_failed_copy_fails_its_transfer_and_no_later_one(start_pair, vendor, env):
    initiator, target = ends = start_pair(env=env)
    allocating = "aclrtMallocHost" if vendor == "npu" else "cuMemHostAlloc"
    cases = [
        (initiator, f"fail:{allocating}", "device", "host"),
        (initiator, "fault", "device", "host"),
    ]
    cases += [(target, "fault", "host", "device"), (initiator, "fault", "device", "device")]
    for end, settings, *places in cases:
        starts = [initiator.start_of(places[0]), target.start_of(places[1])]
        end.set(settings)
        for is_write in True, False:
            assert "DeviceError" in initiator.move(target, is_write, [(*starts, 3 * MIB)])
        end.set("")
        check_both_ways(ends, starts)


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
def test_write_succeeds_only_once_it_is_in_the_device(start_pair, env):
    initiator, target = start_pair(env=env)
    initiator.put(initiator.base, noise(MIB))
    target.set("stall")
    write = prepared(target, True, [initiator.base], [target.device], [MIB])
    initiator.run(f"transfer = native.spawn({write}, None)")
    eventually(lambda: target.counts()["waiting"])
    # Host memory is served meanwhile.
    check_blocks([initiator, target], [initiator.device, target.base], True, KIB, 1)
    assert not initiator.eval("transfer.done()")
    target.set("")
    initiator.run("transfer.wait()")
    assert np.array_equal(target.get(target.device, MIB), noise(MIB))


@pytest.mark.parametrize("settings", ["stall", "stall deny:aclrtStreamAbort"])
def test_stuck_copy_never_lands_after_its_transfer_has_ended(start_pair, vendor, settings):
    initiator, target = ends = start_pair(env=IMPATIENT)
    target.memory[:] = 9
    initiator.run(f"""
        import threading, time
        card.set({settings!r})
        lifted, began = threading.Timer(1.2, card.set, [""]), time.monotonic()
        lifted.start()
    """)
    assert "TimedOut" in initiator.move(target, False, [(initiator.device, target.base, 8 * MIB)])
    is_aborted = vendor == "npu" and settings == "stall"
    assert not initiator.counts()["waiting"]
    assert is_aborted or initiator.eval("time.monotonic() - began") >= 1.2
    initiator.put(initiator.device, np.zeros(8 * MIB))
    initiator.run("lifted.join()")
    assert not initiator.get(initiator.device, 8 * MIB).any()
    check_both_ways(ends)


@pytest.mark.parametrize("vendor", ["cuda"])
def test_unregister_waits_for_a_copy_in_the_device(start_pair):
    initiator, target = start_pair(env=TCP_ONLY | IMPATIENT)
    target.set("stall")
    assert "Error" in initiator.move(target, True, whole(initiator, target))
    assert "TimedOutError" in target.eval(
        f"cards.attempt(lambda: native.unregister([{target.device}]))"
    )
    target.set("")
    target.run(f"native.unregister([{target.device}]); card.free({target.device})")


def test_regions_of_one_allocation_are_mapped_once_and_recalled_one_by_one(start_pair):
    initiator, target = ends = start_pair()
    halves = [target.device, target.device + 8 * MIB]
    assert target.call("unregister_memory", target.device) == 0
    assert target.call("batch_register_memory", halves, [8 * MIB] * 2) == 0
    assert {check_both_ways(ends, [initiator.device, half]) for half in halves} == {"device-ipc"}
    assert target.call("unregister_memory", halves[0]) == 0
    assert "RefusedError" in initiator.move(target, True, whole(initiator, target))
    assert check_both_ways(ends, [initiator.device, halves[1]]) == "device-ipc"
    assert initiator.counts()["imports"] == 1
    target.run(f"native.unregister([{halves[1]}]); card.free({target.device})")


@pytest.mark.parametrize("call", ["unregister([device])", "close()"])
@pytest.mark.parametrize("fate", ["thaw", "kill"])
def test_frozen_importer_holds_the_memory_until_it_thaws_or_dies(start_pair, call, fate):
    initiator, target = ends = start_pair(env=IMPATIENT)
    assert check_both_ways(ends) == "device-ipc"
    target.run(f"device = {target.device}")
    initiator.freeze()
    assert "TimedOutError" in target.eval(f"cards.attempt(lambda: native.{call})")
    getattr(initiator, fate)()
    eventually(lambda: target.eval(f"cards.attempt(lambda: native.{call})") is None)
    target.run("card.free(device)")


def test_copy_into_a_dead_peers_memory_fails(start_pair):
    initiator, target = ends = start_pair()
    assert check_both_ways(ends) == "device-ipc"
    initiator.set("stall")
    write = prepared(target, True, [initiator.device], [target.device], [MIB])
    initiator.run(f"transfer = native.spawn({write}, None)")
    eventually(lambda: initiator.counts()["waiting"])
    target.kill()
    initiator.set("")
    assert "UnreachableError" in initiator.eval("cards.attempt(transfer.wait)")


@pytest.mark.parametrize("vendor", ["cuda"])
def test_write_that_timed_out_at_a_frozen_peer_does_not_land_when_it_thaws(start_pair):
    initiator, target = ends = start_pair(env=IMPATIENT)
    starts = [initiator.base, target.device]
    check_both_ways(ends, starts)
    target.put(target.device, np.zeros(MIB))
    target.freeze()
    assert "TimedOut" in initiator.move(target, True, [(*starts, MIB)])
    target.thaw()
    assert initiator.move(target, False, [(*starts, MIB)]) == "cross-memory"
    assert not target.get(target.device, MIB).any()


def test_runtime_that_is_finalised_under_us_gives_errors_and_a_clean_exit(start_pair):
    initiator, target = ends = start_pair()
    check_both_ways(ends)
    check_both_ways(ends, [initiator.base, target.device])
    for end in ends:
        end.run("card.set('finalised'); card.close = lambda: None")
    assert "DeviceError" in initiator.move(target, True, whole(initiator, target))


def test_mooncake_reaches_our_device_and_we_reach_it(
    start_device_peer, start_peer, mooncake_python, vendor
):
    ours, theirs = start_device_peer(vendor), start_peer(mooncake_python)
    theirs.memory[: 3 * MIB] = data = noise(3 * MIB)
    assert theirs.call("transfer_sync_write", ours.name, theirs.base, ours.device, 3 * MIB) == 0
    assert np.array_equal(ours.get(ours.device, 3 * MIB), data)
    assert (
        theirs.call("transfer_sync_read", ours.name, theirs.base + 3 * MIB, ours.device, 3 * MIB)
        == 0
    )
    assert (
        ours.move(theirs, False, [(ours.device + 3 * MIB, theirs.base + 3 * MIB, 3 * MIB)]) == "tcp"
    )
    assert ours.move(theirs, True, [(ours.device, theirs.base + 6 * MIB, 6 * MIB)]) == "tcp"
    assert np.array_equal(theirs.memory[: 12 * MIB], np.tile(data, 4))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def open_desk(peer):
    """Returns the connection, and a function that sends a request's fields and gives the reply."""
    connection = wire.connect_data(peer.port)
    instance = wire.descriptor_of(peer.port)["kvferry"]["instance"]
    connection.sendall(b"kvferry\xff" + struct.pack("<QQ", 1 << 32 | 3, instance))

    def ask(*fields):
        body = b"".join(map(varint, fields))
        connection.sendall(struct.pack("<I", len(body)) + body)
        return wire.receive(connection, int.from_bytes(wire.receive(connection, 4), "little"))

    return connection, ask


@pytest.mark.parametrize("vendor", ["cuda"])
def test_desk_checks_what_it_is_asked(start_pair):
    target = (ends := start_pair())[1]
    connection, ask = open_desk(target)
    with connection:
        assert b"may not inspect" in ask(1, 1, target.device, 12345, 1, 0)
        assert b"no sense" in ask(4, 1, 0, 1, target.device, 8, 0)
        assert b"no region" in ask(3, 99)
        assert ask(3, 1)[0] == 2
        assert ask(4, 0, 7, 1, target.device, 8, 0) == b"\3"
        assert ask(4, 1, 7, 1, target.device, 8, 1, 1)[0] == 8, "it had expired"
        for start, nbytes in (target.device - 1, 8), (target.base, 8), (2**64 - 1, 8):
            assert b"not inside" in ask(4, 1, 0, 1, start, nbytes, 0)
        for fields in (8, 1, target.device, 8), (0, 0), (0, 1, target.device, 2 * MIB + 1):
            assert b"do not fit" in ask(4, 1, *fields, 0)
        assert ask(9) == b""
    for seed in range(20):
        with open_desk(target)[0] as connection:
            connection.sendall(struct.pack("<I", 40 << seed % 2 * 20) + noise(40, seed).tobytes())
    assert check_both_ways(ends) == "device-ipc"


@pytest.mark.parametrize("vendor", ["cuda"])
def test_peer_with_no_bounce_ring_to_spare_is_reached_by_tcp(start_pair, capfd):
    initiator, target = ends = start_pair()
    desks = [open_desk(target) for _ in range(64)]
    assert [ask(3, 1)[0] for _, ask in desks] == [2] * 64
    assert check_both_ways(ends, [initiator.base, target.device]) == "tcp"
    assert "64 connections have a bounce ring" in capfd.readouterr().err
    assert len(wire.descriptor_of(target.port)["buffers"]) == 2
    for connection, _ in desks:
        connection.close()
    eventually(
        lambda: initiator.move(target, True, whole(initiator, target, "host")) == "cross-memory"
    )


@pytest.mark.parametrize(
    ("misuse", "violation"),
    [
        ("card.library.aclFinalize()", "was finalised"),
        ("card.bind(1)", "context was changed"),
        (
            "card.library.aclrtMemcpy(*[ctypes.c_void_p(n) for n in (base, 8, base, 8)], 1)",
            "really of kind 0",
        ),
        ("card.library.aclrtCreateStream(ctypes.byref(ctypes.c_void_p()))", "leaked a stream"),
    ],
)
def test_simulator_notices_misuse(start_device_peer, tmp_path, misuse, violation):
    peer = start_device_peer("npu")
    peer.run(misuse)
    peer.finish()
    assert violation in (tmp_path / "violations").read_text()
    (tmp_path / "violations").unlink()


@pytest.mark.parametrize("env", [TCP_ONLY, {}], ids=["tcp", "same-host"])
@pytest.mark.parametrize("is_wanted", [True, False])
@pytest.mark.parametrize("vendor", ["cuda"])
def test_write_that_expires_in_the_devices_queue_lands_only_if_still_wanted(
    start_pair, env, is_wanted
):
    initiator, target = ends = start_pair(env=env)
    check_both_ways(ends, [initiator.base, target.device])
    target.put(target.device, np.zeros(3 * KIB))
    target.set("stall")
    initiator.memory[:KIB] = 1
    # The first two take both of the device's threads.
    for index in range(3):
        write = prepared(target, True, [initiator.base], [target.device + index * KIB], [KIB])
        initiator.run(f"write{index} = native.spawn({write}, None)")
        eventually(lambda index=index: target.counts()["waiting"] == min(index + 1, 2))
    initiator.run("__import__('time').sleep(1.2)" if is_wanted else "write2.cancel()")
    target.set("")
    initiator.run("write0.wait(), write1.wait()" + ", write2.wait()" * is_wanted)
    assert list(target.get(target.device, 3 * KIB)[::KIB]) == [1, 1, is_wanted]
