"""The NPUs' own links, when all is well. scripts/device-check runs these on hardware too."""

import os
import subprocess
import sys

import numpy as np
import pytest

from devices import DEVICE_COUNT, HARDWARE, SOURCES, check_both_ways, check_conformance
from npus import assert_nothing_staged, join_pool, parts_of
from peers import HOST, KIB, MIB, noise
from services import free_port

on_simulator = pytest.mark.skipif(bool(HARDWARE), reason="it needs simulated hosts or counts")
pytestmark = pytest.mark.skipif(
    HARDWARE == "cuda" or DEVICE_COUNT < 2, reason="it needs two NPUs of one host"
)


@pytest.mark.parametrize(
    ("hosts", "settings", "path"),
    [
        ((0, 0), "", "hccs"),
        pytest.param((0, 0), "expandable", "hccs", marks=on_simulator),
        pytest.param((0, 1), "", "npu-roce", marks=on_simulator),
        pytest.param((0, 1), "a3", "hccs", marks=on_simulator),
    ],
)
def test_link_is_chosen_by_where_the_npus_are(start_npus, capfd, hosts, settings, path):
    initiator, target = ends = start_npus(hosts, settings)
    assert check_both_ways(ends) == check_both_ways(ends, size=1153, count=9000, gap=1) == path
    assert check_both_ways(ends[::-1]) == path
    assert_nothing_staged(ends)
    assert initiator.eval("native.stats()[:2]") == target.eval("native.stats()[2:]")
    assert capfd.readouterr().err == ""
    assert check_conformance(ends, ["device", "device"]) == path


def test_host_memory_takes_other_paths_between_device_transfers(start_npus, capfd):
    initiator, target = ends = start_npus((0, 0))
    for _ in range(2):
        assert check_both_ways(ends) == "hccs"
        for starts in (initiator.base, target.device), (initiator.device, target.base):
            assert check_both_ways(ends, starts) == "cross-memory"
        mixed = [(initiator.device, target.device, KIB), (initiator.device, target.base, KIB)]
        assert initiator.move(target, True, mixed) == "cross-memory"
    assert HARDWARE or initiator.counts()["connections"] == 1
    assert capfd.readouterr().err == ""


def test_two_processes_on_one_npu_use_ipc(start_device_peer, capfd):
    ends = [start_device_peer("npu", hixl_host=0) for _ in range(2)]
    assert check_both_ways(ends) == "device-ipc"
    assert capfd.readouterr().err == ""


@on_simulator
@pytest.mark.parametrize(("same_host", "path"), [("1", "device-ipc"), ("0", "npu-roce")])
def test_region_that_hccs_does_not_take_has_the_next_best_path(start_npus, same_host, path):
    initiator, target = ends = start_npus((0, 0), env={"KVFERRY_SAME_HOST": same_host})
    start = target.eval(f"card.allocate({8 * MIB})") + 4096
    assert target.call("register_memory", start, 4 * MIB) == 0
    assert check_both_ways(ends, [initiator.device, start]) == path
    assert check_both_ways(ends) == "hccs"


@on_simulator
def test_memory_comes_and_goes_at_both_ends_of_a_connection(start_npus, capfd):
    ends = start_npus((0, 1))
    for end in ends * 2:
        assert check_both_ways(ends) == "npu-roce"
        start = end.eval(f"card.allocate({4 * MIB})")
        assert end.call("register_memory", start, 4 * MIB) == 0
        assert (
            check_both_ways(ends, [start if it is end else it.device for it in ends]) == "npu-roce"
        )
        end.run(f"native.unregister([{start}]); card.free({start})")
    assert_nothing_staged(ends)
    assert capfd.readouterr().err == ""


@on_simulator
def test_threads_share_one_connection(start_npus):
    initiator, target = start_npus((0, 1))
    data, size = noise(16 * MIB), 256 * KIB
    initiator.put(initiator.device, data)
    codes = initiator.run(f"""
        from concurrent.futures import ThreadPoolExecutor
        def write(at):
            call = {target.name!r}, [{initiator.device} + at], [{target.device} + at], [{size}]
            if at % {2 * size}:
                return engine.batch_transfer_sync_write(*call)
            return engine.get_batch_transfer_status([engine.batch_transfer_async_write(*call)])
        result = list(ThreadPoolExecutor(24).map(write, range(0, {len(data)}, {size})))
    """)
    assert codes == [0] * 64 and np.array_equal(target.get(target.device, len(data)), data)
    assert initiator.counts()["connections"] == 1
    assert_nothing_staged([initiator, target])


@pytest.mark.parametrize("hosts", [(0, 0), pytest.param((0, 1), marks=on_simulator)])
def test_store_moves_between_an_npu_and_another_processs_segment(start_npus, master, hosts, capfd):
    client, holder = ends = start_npus(hosts)
    join_pool(holder, master, 32 * MIB)
    join_pool(client, master, 0)
    data, keys = noise(8 * MIB), [f"block{at}" for at in range(16)]
    client.put(client.device, data)
    assert (
        client.eval(f"store.batch_put_from_multi_buffers({keys}, *{parts_of(client, 16)})")
        == [0] * 16
    )
    client.put(client.device, np.zeros(8 * MIB))
    lens = client.eval(f"store.batch_get_into_multi_buffers({keys}, *{parts_of(client, 16)})")
    assert lens == [512 * KIB] * 16 and np.array_equal(client.get(client.device, 8 * MIB), data)
    assert client.eval("[row[1] for row in native.traffic()]") == ["npu-roce"] * 2
    assert_nothing_staged(ends)
    assert capfd.readouterr().err == ""
    for end in ends[::-1]:
        end.run("store.close()")


@on_simulator
def test_number_as_device_name_is_the_npu_of_a_holder_that_has_no_device_memory(
    start_npus, master, capfd
):
    client, holder = start_npus((0, 1))
    holder.run(f"""
        import threading
        def join():
            global own, store
            own = kvferry.Engine("127.0.0.1", protocol="ascend_direct", devices="1")
            store = kvferry.Store({master.address!r}, segment="16MB", engine=own)
        # This thread has no context.
        thread = threading.Thread(target=join)
        thread.start(), thread.join()
    """)
    join_pool(client, master, 0)
    assert client.eval(f"store.put_from('key', {client.device}, {MIB})") == 0
    assert client.eval("[row[1] for row in native.traffic()]") == ["npu-roce"]
    assert capfd.readouterr().err == ""
    client.run("store.close()")
    holder.run("store.close(); own.close()")


def test_setup_warns_of_nics_that_its_shared_engine_lacks(start_npus, master, capfd):
    [client] = start_npus((0,))
    join_pool(client, master, 0, devices="0")
    assert capfd.readouterr().err == ""
    join_pool(client, master, 0, devices="mlx5_7")
    [warning] = capfd.readouterr().err.splitlines()
    assert "mlx5_7" in warning and "MC_TE_FILTERS" in warning
    client.run("store.close()")


@pytest.mark.parametrize("hosts", [(0, 0), pytest.param((0, 1), marks=on_simulator)])
def test_check_between_two_hosts_passes(simulator, tmp_path, hosts):
    env = dict(os.environ, SIM_VIOLATIONS=str(tmp_path / "violations"))
    if not HARDWARE:
        env["LD_LIBRARY_PATH"] = f"{simulator.build('npu').parent}:{simulator.build_hixl()}"
    names = [f"{HOST}:{free_port()}", f"{HOST}:0"]

    def start(index, *arguments):
        launcher = [] if HARDWARE else [SOURCES / "on-host", str(hosts[index])]
        command = *launcher, sys.executable, SOURCES.with_name("npu_pair.py"), *arguments
        return subprocess.Popen(
            command, env=env | {"NPU_INDEX": str(index)}, stdout=subprocess.PIPE
        )

    # The master takes the port after the first end's.
    free_port()
    with start(0, names[0]) as waiting:
        try:
            assert b"waiting" in waiting.stdout.readline()
            with start(1, *names[::-1]) as checking:
                print(checking.stdout.read().decode())
            assert checking.returncode == 0 and waiting.wait(20) == 0
        finally:
            waiting.kill()
    assert not (tmp_path / "violations").exists()
