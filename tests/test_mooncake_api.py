"""`mooncake.engine`, method by method."""

import json

import numpy as np
import pytest

import mooncake.engine
from mooncake.engine import Read, TransferEngine, TransferNotify, TransferOpcode, Write
from peers import HOST, KIB, MIB, address, eventually, noise, over_tcp, run_python
from wire import MockTarget

NOWHERE = f"{HOST}:1"
UNRESOLVABLE = "a..b:1"

# Mooncake's wheel must agree on each of these. `buffer` is a managed buffer.
AGREED = [
    "engine.register_memory(base, 1)",
    "engine.register_memory(base + len(memory) - 1, 2)",
    "engine.register_memory(buffer_addr=4096, capacity=0, location='cpu:0')",
    "[engine.register_memory(4096, 10), engine.register_memory(4106, 10)]",
    "[engine.unregister_memory(4097), engine.unregister_memory(4096)]",
    "engine.batch_register_memory(buffer_addresses=[], capacities=[])",
    "engine.batch_register_memory([8192, 8200], [10, 10])",
    "engine.batch_register_memory([8192, 9000], [10, 0])",
    "engine.batch_register_memory((8192, 9000), (10, 10))",
    "[engine.batch_unregister_memory([8192, 9000]), engine.batch_unregister_memory([])]",
    "engine.batch_unregister_memory([8192])",
    "engine.get_first_buffer_address(own) == base",
    f"engine.get_first_buffer_address({NOWHERE!r})",
    "engine.write_bytes_to_buffer(buffer, 'h\xe9llo', 6)",
    "engine.write_bytes_to_buffer(buffer + 6, bytearray(b'!?'), 1)",
    "engine.transfer_sync_write(own.encode(), buffer, base, 7, transport_hint='x')",
    "engine.transfer_sync_read('//' + own, buffer + 8, base + 1, 6)",
    "engine.read_bytes_from_buffer(buffer + 8, 6).hex()",
    "engine.transfer_sync_write(own, 0, 0, 0)",
    "engine.transfer_sync_write('', buffer, base, 1)",
    "engine.transfer_sync_read(own, buffer, base - 1, 2)",
    "engine.batch_transfer_sync_write(own, [], [], [])",
    f"engine.batch_transfer_sync_write({NOWHERE!r}, [], [], [])",
    "engine.batch_transfer_sync_read(own, [buffer], [base], [1, 1])",
    "engine.batch_transfer_async_read(own, [buffer], [base], [1, 1])",
    f"engine.batch_transfer_async_write({NOWHERE!r}, [buffer], [base], [1])",
    f"engine.transfer_submit_write({NOWHERE!r}, buffer, base, 1)",
    "engine.get_batch_transfer_status([])",
    f"[engine.send_probe(name) for name in (own, {NOWHERE!r}, {UNRESOLVABLE!r})]",
    "[engine.get_notifies(), engine.warmup_efa_segment('x')]",
    "json.loads(engine.get_local_topology())['cpu:0']",
    "[int(engine.TransferOpcode.Write), str(engine.TransferOpcode.Read)]",
    "engine.free_managed_buffer(buffer, 100)",
]


def test_results_are_those_of_mooncakes_wheel(start_peer, mooncake_python):
    ours, theirs = start_peer(), start_peer(mooncake_python)
    for peer in ours, theirs:
        peer.run(f"own, buffer = {peer.name!r}, engine.allocate_managed_buffer(100)")
    for expression in AGREED:
        assert ours.eval(expression) == theirs.eval(expression), expression
    # The calls that take arrays are newer than this wheel.
    names = "(it for it in dir(engine) if it[0] != '_' and not it.endswith('_arrays'))"
    methods = f"[name for name in {names} if hasattr(engine, name)]"
    assert ours.eval(methods) == theirs.eval(methods)


def finish(engine, batch_id):
    assert batch_id != 0
    return engine.get_batch_transfer_status([batch_id])


def poll(engine, batch_id):
    return eventually(lambda: engine.transfer_check_status(batch_id)) - 1


def lists(name, *numbers):
    return name, *([number] for number in numbers)


WRITES = [
    lambda e, *one: e.transfer_sync_write(*one),
    lambda e, *one: e.transfer_sync(*one, Write),
    lambda e, *one: e.batch_transfer_sync_write(*lists(*one)),
    lambda e, *one: e.batch_transfer_sync(*lists(*one), opcode=TransferOpcode.Write),
    lambda e, *one: poll(e, e.transfer_submit_write(*one)),
    lambda e, *one: finish(e, e.batch_transfer_async_write(*lists(*one))),
    lambda e, *one: finish(e, e.batch_transfer_async(*lists(*one), Write)),
]
READS = [
    lambda e, *one: e.transfer_sync_read(*one),
    lambda e, *one: e.transfer_sync(*one, Read),
    lambda e, *one: e.batch_transfer_sync_read(*lists(*one)),
    lambda e, *one: e.batch_transfer_sync(*lists(*one), Read),
    lambda e, *one: poll(e, e.batch_transfer_async_read(*lists(*one))),
    lambda e, *one: finish(e, e.batch_transfer_async(*lists(*one), Read)),
]


def test_every_transfer_method_moves_bytes_its_own_way(compat, any_peer):
    remote = any_peer.memory[:MIB]
    for method in WRITES + READS:
        local, remote[:] = noise(MIB, 1), noise(MIB, 2)
        expected = (local if method in WRITES else remote).copy()
        assert method(compat, any_peer.name, address(local), any_peer.base, MIB) == 0
        assert np.array_equal(local, expected)
        assert np.array_equal(remote, expected)
        assert method(compat, any_peer.name, address(local), any_peer.base - 1, MIB) < 0


def test_numpy_numbers_and_arrays_are_taken(compat, peer):
    local = noise(16)
    here = np.array([0, 8], np.uint64) + np.uint64(address(local))
    there = np.array([8, 0]) + peer.base
    assert compat.batch_transfer_sync_write(peer.name, here, there, (np.int32(8), 8)) == 0
    assert np.array_equal(peer.memory[:16], np.roll(local, 8))


@pytest.mark.parametrize(
    "call",
    [
        lambda e: e.register_memory(-1, 1),
        lambda e: e.register_memory(1 << 64, 1),
        lambda e: e.register_memory(4096, 1.0),
        lambda e: e.transfer_sync(NOWHERE, 1, 1, 1, 1),
        lambda e: e.transfer_sync(NOWHERE, 1, 1, 1, Write, "notify"),
        lambda e: e.transfer_sync_write(None, 1, 1, 1),
        lambda e: e.batch_transfer_sync_write(NOWHERE, 1, 1, 1),
        lambda e: e.write_bytes_to_buffer(1, memoryview(b"x"), 1),
    ],
)
def test_wrong_type_raises(compat, call):
    with pytest.raises(TypeError):
        call(compat)


def test_impossibly_long_sequence_raises(compat):
    with pytest.raises(MemoryError):
        compat.batch_unregister_memory(range(1 << 62))


def test_calls_before_initialize_fail(capfd):
    engine = TransferEngine()
    assert (engine.get_engine(), engine.get_engine_ptr(), engine.get_notifies()) == (None, 0, [])
    assert json.loads(engine.get_local_topology()) == {"cpu:0": [[], []]}
    assert engine.get_rpc_port() == engine.send_probe(NOWHERE) == -1
    assert engine.register_memory(4096, 1) == engine.unregister_memory(4096) == -1
    assert engine.transfer_sync_read(NOWHERE, 1, 1, 1) == -1
    assert engine.transfer_submit_write(NOWHERE, 1, 1, 1) == 0
    assert engine.allocate_managed_buffer(1) == engine.get_first_buffer_address(NOWHERE) == 0
    assert "call initialize first" in capfd.readouterr().err


def test_misuse_that_crashes_mooncake_gives_an_error(compat, peer):
    assert compat.transfer_check_status(0) == compat.get_batch_transfer_status([0, 1 << 63]) == -1
    assert compat.batch_register_memory([4096, 8192], [1]) == -1
    assert compat.read_bytes_from_buffer(8, 8) == compat.read_bytes_from_buffer(8, 1 << 62) == b""
    assert compat.write_bytes_to_buffer(8, b"x", 1) == -1
    assert compat.write_bytes_to_buffer(compat.allocate_managed_buffer(8), b"x", 2) == -1
    assert compat.allocate_managed_buffer((1 << 64) - 1) == 0
    assert compat.transfer_sync_write(peer.name, 8, peer.base, 8) == -1
    assert compat.transfer_sync_read(peer.name, 8, peer.base, 8) == -1
    assert compat.transfer_sync_read(peer.name, (1 << 64) - 1, peer.base, 8) == -1


def test_batch_id_is_consumed_once(compat, peer):
    local = noise(8)
    batch_id = compat.transfer_submit_write(peer.name, address(local), peer.base, 8)
    assert compat.get_batch_transfer_status([batch_id, batch_id]) == 0
    assert compat.transfer_check_status(batch_id) == -1


@over_tcp
def test_pending_batch_polls_as_zero(compat, peer):
    local = noise(8)
    assert compat.transfer_sync_read(peer.name, address(local), peer.base, 8) == 0
    peer.freeze()
    batch_id = compat.transfer_submit_write(peer.name, address(local), peer.base, 8)
    assert compat.transfer_check_status(batch_id) == 0
    peer.thaw()
    assert poll(compat, batch_id) == 0


def test_peer_that_never_answered_gets_no_batch_id(start_peer):
    caller, frozen = start_peer(env={"KVFERRY_TIMEOUT": "0.5"}), start_peer()
    frozen.freeze()
    one = f"{frozen.name!r}, base, {frozen.base}, 8"
    caller.run(f"import threading; threading.Timer(0, engine.transfer_sync_read, [{one}]).start()")
    assert caller.eval(f"engine.transfer_submit_write({one})") == 0


@over_tcp
def test_failed_batch_ends_the_wait_and_the_other_batches(compat, start_peer):
    frozen, healthy, local = start_peer(), start_peer(), noise(KIB)
    assert compat.batch_transfer_sync_read(frozen.name, [], [], []) == 0
    frozen.freeze()
    stuck = compat.batch_transfer_async_read(frozen.name, [address(local)], [frozen.base], [KIB])
    refused = compat.transfer_submit_write(healthy.name, address(local), 8, 8)
    assert compat.get_batch_transfer_status([refused, stuck]) == -1
    frozen.thaw()
    assert compat.transfer_sync_write(frozen.name, address(local), frozen.base + KIB, 8) == 0
    assert local.all()


@pytest.mark.parametrize("length", [0, 1, 8 * KIB + 1, 129 * MIB, 257 * MIB])
def test_managed_buffer_is_whole_reachable_and_freed_once(length, peer):
    engine = TransferEngine()
    assert engine.initialize_ext(HOST, "P2PHANDSHAKE", "tcp", None, "etcd") == 0
    first, second = (engine.allocate_managed_buffer(length) for _ in range(2))
    assert abs(first - second) >= max(length, 1)
    peer.memory[0], last = 7, first + max(length - 1, 0)
    name = f"{HOST}:{engine.get_rpc_port()}"
    assert peer.call("transfer_sync_write", name, peer.base, last, 1) == (0 if length else -1)
    assert engine.read_bytes_from_buffer(last, 1) == (b"\7" if length else b"\0")
    assert engine.free_managed_buffer(first, length + 1) == -1
    assert [engine.free_managed_buffer(first, length) for _ in range(2)] == [0, -1]
    assert len({second, *(engine.allocate_managed_buffer(length) for _ in range(2))}) == 3


def test_failed_batch_unregister_leaves_nothing_stuck(compat):
    assert compat.batch_register_memory([4096, 8192], [8, 8]) == 0
    assert compat.batch_unregister_memory([4096, 5000, 8192]) == -3
    assert compat.batch_register_memory([4096, 8192], [8, 8]) == 0


def test_notify_follows_its_data_and_only_success(compat, any_peer):
    local, notify = noise(8), TransferNotify("kv\n", 'd\xf6ne "\U0001f6a2"')
    assert compat.transfer_sync(any_peer.name, address(local), 8, 8, Write, notify) == -1
    assert compat.transfer_sync(any_peer.name, address(local), any_peer.base, 8, Write, notify) == 0
    take = "[[each.name, each.msg] for each in engine.get_notifies()]"
    assert any_peer.eval(take) == [[notify.name, notify.msg]]
    assert any_peer.eval(take) == []


def test_lost_notify_is_a_failure(compat):
    local = noise(8)
    with MockTarget() as target:
        one = target.name, address(local), target.BASE, 8, Write
        assert compat.transfer_sync(*one) == 0
        assert compat.transfer_sync(*one, TransferNotify("a", "b")) == -1


def test_second_initialize_replaces_the_engine(compat):
    inner, buffer = compat.get_engine(), compat.allocate_managed_buffer(8)
    assert isinstance(inner, mooncake.engine.InnerTransferEngine)
    assert compat.register_memory(4096, 8) == 0
    assert compat.initialize(f"{HOST}:123:npu_2", "P2PHANDSHAKE", "tcp", None) == 0
    assert compat.get_engine() is not inner
    assert 15000 <= compat.get_rpc_port() <= 17000
    assert compat.register_memory(4096, 8) == 0
    assert compat.write_bytes_to_buffer(buffer, b"still ok", 8) == 0


@pytest.mark.parametrize(("protocol", "nics"), [("rdma", "mlx5_0"), ("ascend", "")])
def test_missing_hardware_gives_tcp_and_one_warning(protocol, nics):
    done = run_python(f"""
        from mooncake.engine import TransferEngine
        engine = TransferEngine()
        assert engine.initialize("{HOST}", "P2PHANDSHAKE", "{protocol}", "{nics}") == 0
        name, buffer = f"{HOST}:{{engine.get_rpc_port()}}", engine.allocate_managed_buffer(16)
        assert [engine.transfer_sync_write(name, buffer, buffer + 8, 8) for _ in "ab"] == [0, 0]
    """)
    [warning] = done.stderr.splitlines()
    assert protocol in warning
    assert "TCP" in warning


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((HOST, "P2PHANDSHAKE", "rmda"), '"rmda"'),
        ((HOST, "P2PHANDSHAKE", "xgmi"), '"xgmi"'),
        ((HOST, "P2PHANDSHAK", "tcp"), "P2PHANDSHAKE"),
        (("", "P2PHANDSHAKE", "tcp"), "the host is empty"),
    ],
)
def test_bad_initialize_logs_its_cause(arguments, cause, capfd):
    assert TransferEngine().initialize(*arguments, "") == -1
    assert cause in capfd.readouterr().err


def test_peer_name_cannot_forge_a_log_line(compat, capfd):
    assert compat.send_probe("x\n[ERROR] forged") == -1
    assert len(capfd.readouterr().err.splitlines()) == 1
