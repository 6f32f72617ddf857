"""`mooncake.store`: the same as Mooncake's, but for its faults."""

import inspect
import json
import os
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import pools
from mooncake import store as module
from mooncake.mooncake_config import MooncakeConfig
from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator
from peers import HOST, KIB, MIB, address, noise, on_each_path, run_python
from pools import holds, join, put, setup_arguments
from services import Etcd, Http, MooncakeMaster, free_port
from store_calls import config


def test_results_are_those_of_mooncakes_wheel(master, start_service, start_peer, mooncake_python):
    theirs = start_service(pools.Master, program=MooncakeMaster.program_of(mooncake_python))
    results = []
    for peer, its_master in (start_peer(), master), (start_peer(mooncake_python), theirs):
        join(peer, its_master, 64 * MIB)
        results.append(peer.run("import store_calls; result = store_calls.run(store)"))
    ours, theirs = results
    assert {call: (ours[call], theirs[call]) for call in ours if ours[call] != theirs[call]} == {}


def test_generated_calls_give_mooncakes_results(master, start_service, start_peer, mooncake_python):
    theirs = start_service(pools.Master, program=MooncakeMaster.program_of(mooncake_python))
    results = []
    for peer, its_master in (start_peer(), master), (start_peer(mooncake_python), theirs):
        join(peer, its_master, 64 * MIB)
        results.append(
            peer.run("import generated_calls; result = generated_calls.run(store, 1, 3000)")
        )
    differing = [pair for pair in zip(*results, strict=True) if pair[0] != pair[1]]
    assert not differing, "\n".join(map(str, differing[:20]))


@on_each_path
def test_batches_scatter_over_holders_in_two_round_trips(master, start_peer, start_store):
    names = [join(start_peer(), master, 16 * MIB) for _ in range(3)]
    store, data = start_store(master), noise(12 * MIB).reshape(4, 24, -1)
    keys, back = [f"key{n}" for n in range(24)], np.zeros_like(data)
    size = data.shape[2]

    def parts(array):
        return [[address(layer[n]) for layer in array] for n in range(24)], [[size] * 4] * 24

    before = master.metrics()
    assert store.batch_put_from_multi_buffers(keys, *parts(data), config(replica_num=2)) == [0] * 24
    assert store.batch_get_into_multi_buffers(keys, *parts(back)) == [4 * size] * 24
    assert np.array_equal(back, data)
    after = master.metrics()
    counted = {it: after[it] - before[it] for it in after if "requests" in it and "ping" not in it}
    calls = "put_start", "put_end", "get_replica_list"
    assert {name: count for name, count in counted.items() if count} == {
        f"master_batch_{call}_requests_total": 1 for call in calls
    }
    assert [after[f'segment_allocated_bytes{{segment="{it}"}}'] for it in names] == [8 * MIB] * 3


def test_mooncakes_faults_are_gone(store):
    words, out = np.arange(8, dtype=np.int32), np.zeros(100, np.uint8)
    assert store.put("words", words) == store.put("strided", words[::2]) == 0
    assert store.get_batch(["words", "strided"]) == [words.tobytes(), words[::2].tobytes()]
    assert store.get_batch([]) == []
    there = address(out)
    assert store.batch_get_into(["words"] * 2, [there, there + 32], [32] * 2) == [32] * 2
    assert out[:64].tobytes() == words.tobytes() * 2
    out[:] = 255
    assert store.batch_get_into_ascend("words", [there, there + 50], [30, 50]) == [32]
    assert out[:30].tobytes() + out[50:52].tobytes() == words.tobytes() and out[52] == 255
    assert store.batch_put_from(["null", "fine"], [0, there], [8, 8]) == [-600, 0]
    assert store.remove("words") == 0, "a finished read holds no lease"


def test_every_call_fails_softly_without_setup(store):
    store.close()
    for unready in store, MooncakeDistributedStore():
        assert unready.put("k", b"x") == unready.is_exist("k") == unready.remove_all() == -600
        assert unready.get_size("k") == unready.register_buffer(8, 8) == -600
        assert unready.batch_put_from_ascend("k", [8], [8]) == [-600]
        assert unready.batch_get_into(["k"], [8], [8]) == unready.batch_remove(["k"]) == [-600]
        assert unready.batch_get_session_start(["k"]) == [-600]
        assert unready.get_into_ranges([8], [["k"]], [[[0]]], [[[0]]], [[[1]]]) == [[[-600]]]
        assert (unready.get_buffer("k"), unready.batch_get_replica_desc(["k"])) == (None, {})


def test_batch_past_a_limit_is_refused(store, capfd):
    assert set(store.batch_is_exist(["k"] * (2**18 + 1))) == {-600}
    assert set(store.batch_is_exist(["k" * MIB] * 65)) == {-600}
    assert store.put("k" * (MIB + 1), b"x") == -600
    assert store.batch_is_exist(["k"] * 2**18) == [0] * 2**18
    assert "split the batch" in capfd.readouterr().err
    for wrong in "key", [1], ["\ud800"], range(1 << 60):
        with pytest.raises(TypeError):
            store.batch_is_exist(wrong)


def test_shared_engine_has_the_registrations_and_outlives_the_store(master, compat, peer):
    store, data = MooncakeDistributedStore(), noise(KIB)
    name = f"{HOST}:{compat.get_rpc_port()}"
    arguments = setup_arguments(master, 16 * MIB, name)
    with pytest.raises(RuntimeError, match="get_engine"):
        store.setup(*arguments, compat)
    assert store.setup(*arguments, compat.get_engine()) == 0
    assert compat.register_memory(address(data), KIB) == 0
    assert store.register_buffer(address(data), KIB) == -600
    wish = config(preferred_segment=name, prefer_alloc_in_same_node=True)
    assert store.batch_put_from_ascend("k", [address(data)], [KIB], wish) == [0]
    [replica] = store.get_replica_desc("k")
    assert replica.get_memory_descriptor().buffer_descriptor.transport_endpoint == name
    join(peer, master)
    assert peer.eval("list(store.get('k'))") == data.tolist()
    store.close()
    assert peer.eval("store.is_exist('k')") == 0
    assert peer.call("transfer_sync_read", name, peer.base, address(data), KIB) == 0


def test_same_node_means_the_writers_host(master, start_store):
    names = [f"127.0.0.{n}:1234:npu_0" for n in (1, 2, 3)]
    assert [start_store(master, MIB, name).get_hostname() for name in names] == names
    writer, data = start_store(master, name="127.0.0.2"), noise(KIB)
    for key in "abc":
        wish = config(prefer_alloc_in_same_node=True)
        assert writer.batch_put_from_ascend(key, [address(data)], [KIB], wish) == [0]
    assert master.metrics()[f'segment_allocated_bytes{{segment="{names[1]}"}}'] == 3 * KIB


def test_stores_find_each_other_through_a_metadata_service(master, start_service):
    url, stores = start_service(Http).url, [MooncakeDistributedStore() for _ in range(2)]
    for store, size in zip(stores, [MIB, 0], strict=True):
        assert store.setup("localhost", url, size, MIB, "tcp", "", master.address) == 0
    assert stores[1].put("k", b"x") == 0 and stores[0].get("k") == b"x"
    assert [store.close() for store in stores] == [0, 0]


def test_dict_setup_takes_the_spellings_of_config_files(master, capfd):
    store = MooncakeDistributedStore()
    settings = {
        **{"local_hostname": HOST, "metadata_server": "P2PHANDSHAKE", "device_name": "mlx5_0"},
        **{"master_server_address": f" {master.address} ", "global_segment_size": "1.5 mb"},
    }
    for _ in range(2):
        assert store.setup(settings | {"transfer_timeout": "1"}) == 0
    assert master.metrics()["master_total_capacity_bytes"] == 1.5 * MIB
    log = capfd.readouterr().err
    assert "'transfer_timeout' is not provided" in log
    for name, value in ("local_hostname", None), ("local_buffer_size", "x"), ("tenant_id", "_t"):
        assert store.setup(settings | {name: value}) == -600
        assert name in capfd.readouterr().err
    assert store.setup(settings | {"global_segment_size": 1000}) == -600
    assert store.setup(settings | {"protocol": "rpc_only", "global_segment_size": 0}) == 0
    assert store.setup(settings | {"protocol": "rmda"}) == -1
    assert "enable_ssd_offload" in inspect.signature(store.setup).parameters


def test_wrong_master_is_named(monkeypatch, start_service, mooncake_python, capfd):
    theirs = start_service(pools.Master, program=MooncakeMaster.program_of(mooncake_python))
    monkeypatch.setenv("KVFERRY_TIMEOUT", "0.3")
    with socket.create_server((HOST, 0)) as silent:
        for master, cause in [
            (f"{HOST}:{free_port()}", "refused"),
            (f"{HOST}:{silent.getsockname()[1]}", "silent"),
            (theirs.address, "not kvferry"),
            (f"{HOST}:port", "malformed"),
            (f"etcd://{HOST}:{free_port()}", "etcd"),
            (start_service(Etcd).url, "--enable_ha"),
        ]:
            code = MooncakeDistributedStore().setup(HOST, "P2PHANDSHAKE", 0, 0, "tcp", "", master)
            log = capfd.readouterr().err
            assert code == -1 and cause in log and master in log


def test_dummy_client_joins_the_pool_of_its_node(master, start_service, monkeypatch):
    monkeypatch.setenv("KVFERRY_TIMEOUT", "2")
    node, store = start_service(pools.Node, master), MooncakeDistributedStore()
    assert store.setup_dummy(MIB, MIB, f"{HOST}:{free_port()}") == -1
    assert store.setup_dummy(MIB, MIB, node.address) == 0 and store.get_hostname() == ""
    allocator, data = MooncakeHostMemAllocator(), noise(KIB)
    start = allocator.alloc(MIB)
    assert store.register_buffer(start, MIB) == put(store, "k", data) == 0
    assert store.get_into("k", start, MIB) == KIB and store.put_from("copy", start, KIB) == 0
    assert holds(store, "copy", data)
    assert (store.close(), allocator.free(start), allocator.free(start)) == (0, 0, -1)


def test_session_reads_one_value_until_its_lease_ends(start_service, start_store):
    store = start_store(start_service(pools.Master, "--default_kv_lease_ttl=1s"), MIB)
    out = np.zeros(3, np.uint8)

    def read():
        return store.batch_get_into_multi_buffer_ranges(["k"], [[address(out)]], [[3]], [[0]])

    assert store.upsert("k", b"old") == 0 and store.batch_get_session_start(["k"]) == [0]
    assert store.upsert("k", b"new") == 0 and read() == [3] and out.tobytes() == b"old"
    time.sleep(1.2)
    assert read() == [-707]


def test_thread_is_bound_to_a_numa_node(capfd):
    before, after = os.sched_getaffinity(0), []
    work = lambda: (module.bind_to_numa_node(9999), after.append(os.sched_getaffinity(0)))  # noqa: E731
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert after == [before] and "NUMA node 9999" in capfd.readouterr().err


def test_config_comes_from_a_file_or_the_environment(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="MOONCAKE_MASTER"):
        MooncakeConfig.load_from_env()
    monkeypatch.setenv("MOONCAKE_MASTER", "m:1")
    monkeypatch.setenv("MOONCAKE_OFFLOAD_ENABLED", "Enable")
    expected = MooncakeConfig(
        "localhost", "P2PHANDSHAKE", 3355443200, 2**30, "tcp", "", "m:1", True
    )
    assert MooncakeConfig.load_from_env() == expected

    path = Path(tmp_path, "config.json")
    settings = vars(expected) | {"global_segment_size": "3.125 GB", "protocol": " TCP", "own": 1}
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(path))
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        path.write_text(json.dumps(settings), encoding)
        assert MooncakeConfig.load_from_env() == expected
    for name, value in ("protocol", " "), ("local_buffer_size", -1), ("enable_ssd_offload", "hm"):
        path.write_text(json.dumps(settings | {name: value}))
        with pytest.raises(ValueError, match=name):
            MooncakeConfig.from_file(path)


def test_process_may_exit_or_fork_with_an_open_store(master):
    done = run_python(f"""
        import os, sys
        from mooncake.store import MooncakeDistributedStore
        store = MooncakeDistributedStore()
        assert store.setup(*{setup_arguments(master, MIB)}) == store.put("k", b"x") == 0
        assert store.batch_get_session_start(["k"]) == [0]
        if os.fork() == 0:
            sys.exit(store.is_exist("k") != -600)
        assert os.wait()[1] == 0 and store.get("k") == b"x"
    """)
    assert "fork" in done.stderr and master.segments() == []
