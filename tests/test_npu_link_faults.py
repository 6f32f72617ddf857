"""HIXL that is missing or fails, and peers that die or freeze, on the simulator."""

import socket
import time
from pathlib import Path

import numpy as np
import pytest

from devices import check_both_ways, prepared
from npus import join_pool
from peers import HOST, KIB, MIB, eventually, noise
from pools import Master
from services import Http, free_port

APART = (0, 1)
IMPATIENT = {"KVFERRY_TIMEOUT": "1"}


def blocks_of(initiator, target, nbytes=MIB):
    return [(initiator.device, target.device, nbytes)]


def start_stalled(initiator, target, is_write):
    """Leaves a `transfer` whose batch HIXL has."""
    initiator.set("link_stall")
    move = prepared(target, is_write, [initiator.device], [target.device], [MIB])
    initiator.run(f"transfer = native.spawn({move}, None)")
    eventually(lambda: initiator.counts()["waiting"])


def listening_ports(peer):
    folder = Path(f"/proc/{peer.process.pid}")
    files = set()
    for fd in (folder / "fd").iterdir():
        try:
            files.add(str(fd.readlink()))
        except FileNotFoundError:
            continue
    rows = [line.split() for line in (folder / "net/tcp").read_text().splitlines()[1:]]
    return {int(it[1][-4:], 16) for it in rows if it[3] == "0A" and f"socket:[{it[9]}]" in files}


@pytest.mark.parametrize(
    ("end", "settings", "cause"),
    [
        (0, "link_down", "cannot connect"),
        (0, "link_lossy", "not read back"),
        (0, "link_fault", "has failed"),
        (0, "fail:HixlCSClientCreate", "cannot create a client"),
        (0, "fail:HixlCSClientRegMem", "cannot register"),
        (0, "fail:HixlCSClientGetRemoteMem", "cannot list"),
        (1, "fail:HixlCSServerCreate", "cannot create a server"),
        (1, "fail:HixlCSServerListen", "cannot listen"),
        (1, "fail:aclrtMalloc", "no page free"),
    ],
)
def test_link_that_does_not_open_gives_the_next_path_and_one_warning(
    start_npus, capfd, end, settings, cause
):
    ends = start_npus(APART)
    ends[end].set(settings)
    assert check_both_ways(ends) == check_both_ways(ends) == "tcp"
    [warning] = capfd.readouterr().err.splitlines()
    assert cause in warning and "RoCE" in warning


@pytest.mark.parametrize(
    ("hosts", "settings", "path"), [((0, 0), "", "device-ipc"), (APART, "a3", "npu-roce")]
)
def test_without_hccs_the_next_path_still_avoids_the_host(start_npus, capfd, hosts, settings, path):
    assert check_both_ways(start_npus(hosts, f"hccs_down {settings}")) == path
    [warning] = capfd.readouterr().err.splitlines()
    assert "HCCS" in warning


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"env": {"KVFERRY_HIXL": "0"}}, "the peer lacks HIXL"),
        ({"hixl_missing": ("HixlCSClientBatchPutSync",)}, "the peer lacks HIXL"),
        ({"env": {"SIM_NO_ADDRESSES": "1"}}, "/etc/hccn.conf has no address_6"),
    ],
)
def test_peer_that_cannot_use_its_links_is_reached_by_tcp(start_device_peer, capfd, options, cause):
    initiator = start_device_peer("npu", hixl_host=0)
    assert check_both_ways([initiator, start_device_peer("npu", hixl_host=1, **options)]) == "tcp"
    [warning] = capfd.readouterr().err.splitlines()
    assert cause in warning


def test_engine_on_an_npu_warns_if_cann_lacks_hixl(start_device_peer, capfd):
    start_device_peer("npu").run(f"kvferry.Engine({HOST!r}, protocol='ascend').close()")
    [warning] = capfd.readouterr().err.splitlines()
    assert "through host memory" in warning and "CANN 9.1" in warning


def test_memory_of_a_sleep_mode_is_never_given_to_hixl(start_npus):
    assert check_both_ways(start_npus(APART, "expandable sleepy")) == "tcp"


@pytest.mark.parametrize("settings", ["link_fault", "link_stall"])
def test_batch_that_fails_takes_the_next_path_and_the_link_comes_back(start_npus, capfd, settings):
    # The stalled batch takes a part of this, and the next path needs the rest.
    initiator, target = ends = start_npus(APART, env={"KVFERRY_TIMEOUT": "4"})
    assert check_both_ways(ends) == "npu-roce"
    initiator.set(settings)
    assert check_both_ways(ends) == "tcp"
    # What had timed out would land now.
    data = target.get(target.device, 4 * MIB)
    initiator.put(initiator.device, np.zeros(4 * MIB))
    initiator.set("")
    spare = [(initiator.device + 8 * MIB, target.device + 8 * MIB, KIB)]
    eventually(lambda: initiator.move(target, True, spare) == "npu-roce", pause=0.05)
    assert np.array_equal(target.get(target.device, 4 * MIB), data)
    assert len(capfd.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize("is_write", [True, False])
def test_cancel_waits_for_the_batch_and_delays_no_other_peer(start_npus, is_write):
    initiator, target, other = start_npus((0, 1, 2))
    assert check_both_ways([initiator, target]) == "npu-roce"
    start_stalled(initiator, target, is_write)
    initiator.run("import threading; (cancel := threading.Thread(target=transfer.cancel)).start()")
    assert initiator.move(other, True, [(initiator.base, other.base, KIB)]) == "tcp"
    initiator.run("cancel.join(0.3)")
    assert initiator.eval("cancel.is_alive() and not transfer.done()")
    initiator.run("card.set(''); cancel.join()")
    assert check_both_ways([initiator, target]) == "npu-roce"
    assert initiator.counts()["connections"] == 1


@pytest.mark.parametrize("call", ["unregister([device])", "close()"])
def test_idle_initiator_that_is_frozen_does_not_keep_the_memory(start_npus, call):
    initiator, target = ends = start_npus(APART)
    assert check_both_ways(ends) == "npu-roce"
    initiator.freeze()
    target.run(f"device = {target.device}; native.{call}; card.free(device)")
    initiator.thaw()
    assert "Error" in initiator.move(target, True, blocks_of(*ends))


@pytest.mark.parametrize("call", ["unregister([device])", "close()"])
@pytest.mark.parametrize("fate", ["thaw", "kill"])
def test_initiator_frozen_in_a_batch_keeps_the_memory_until_it_thaws_or_dies(
    start_npus, call, fate
):
    initiator, target = ends = start_npus(APART, env={"KVFERRY_TIMEOUT": "2"})
    assert check_both_ways(ends) == "npu-roce"
    start_stalled(initiator, target, True)
    initiator.freeze()
    target.run(f"device = {target.device}")
    assert "TimedOutError" in target.eval(f"cards.attempt(lambda: native.{call})")
    getattr(initiator, fate)()
    if fate == "thaw":
        initiator.set("")
    eventually(lambda: target.eval(f"cards.attempt(lambda: native.{call})") is None)
    target.run("card.free(device)")


def test_peer_that_dies_in_a_batch_fails_the_transfer(start_npus):
    initiator, target = ends = start_npus(APART)
    assert check_both_ways(ends) == "npu-roce"
    start_stalled(initiator, target, True)
    target.kill()
    initiator.set("")
    assert "UnreachableError" in initiator.eval("cards.attempt(transfer.wait)")


def test_frozen_target_times_out_and_is_found_again(start_npus):
    initiator, target = ends = start_npus(APART, env=IMPATIENT)
    assert check_both_ways(ends) == "npu-roce"
    target.put(target.device, np.zeros(MIB))
    target.freeze()
    assert "TimedOut" in initiator.move(target, True, blocks_of(*ends))
    target.thaw()
    eventually(lambda: initiator.move(target, False, blocks_of(*ends)) == "npu-roce", pause=0.05)
    assert not target.get(target.device, MIB).any()


def test_restarted_peer_is_connected_anew(start_npus, start_service):
    metadata = start_service(Http).url
    [initiator] = start_npus((0,), metadata=metadata, host="prefill")
    for host in 1, 2:
        [target] = start_npus((host,), metadata=metadata, host="decode")
        assert check_both_ways([initiator, target]) == "npu-roce"
        assert target.finish() == 0


def test_hixls_port_is_open_only_until_its_client_has_connected(start_npus):
    _, target = ends = start_npus(APART)
    before = listening_ports(target)
    assert check_both_ways(ends) == "npu-roce"
    assert listening_ports(target) == before


def test_server_is_destroyed_if_another_address_connects_first(start_npus, capfd):
    initiator, target = ends = start_npus(APART)
    before = listening_ports(target)
    initiator.run(
        "card.set('slow_connect'); __import__('threading').Timer(1, card.set, ['']).start()"
    )
    initiator.start_move(target, True, blocks_of(*ends))
    [port] = eventually(lambda: listening_ports(target) - before)
    with socket.create_connection((HOST, port), 10, source_address=("127.0.0.2", 0)) as other:
        assert other.recv(1) == b""
    assert listening_ports(target) == before
    assert initiator.result() == "tcp"


def test_token_guards_the_sessions(start_npus):
    assert check_both_ways(start_npus(APART, env={"KVFERRY_TOKEN": "a secret"})) == "npu-roce"


def test_segment_that_hixl_cannot_register_leaves_it_the_device_memory(start_npus, master, capfd):
    client, holder = ends = start_npus(APART, "no_host")
    join_pool(holder, master, 16 * MIB)
    join_pool(client, master, 0)
    for key in "ab":
        assert client.eval(f"store.put_from({key!r}, {client.device}, {MIB})") == 0
        assert check_both_ways(ends) == "npu-roce"
    [warning] = capfd.readouterr().err.splitlines()
    assert "cannot register" in warning
    for end in ends:
        end.run("store.close()")


def test_space_of_a_put_that_is_frozen_in_a_batch_goes_to_nobody_else(start_npus, start_service):
    master = start_service(Master, "--put_start_discard_timeout_sec=1")
    client, holder = start_npus(APART)
    join_pool(holder, master, 2 * MIB)
    join_pool(client, master, 0)
    client.put(client.device, noise(2 * MIB, 1))
    holder.memory[: 2 * MIB] = noise(2 * MIB, 2)
    assert client.eval(f"store.put_from('first', {client.device}, 8), store.remove('first')") == [
        0,
        0,
    ]
    client.run(f"""
        import threading
        card.set("link_stall")
        codes = []
        put = lambda: codes.append(store.put_from("frozen", {client.device}, {3 * MIB // 2}))
        (putting := threading.Thread(target=put)).start()
    """)
    eventually(lambda: client.counts()["waiting"])
    client.freeze()
    eventually(lambda: master.metrics()["master_put_revoke_requests_total"])
    time.sleep(0.3)
    put = f"store.put_from('later', {holder.base}, {3 * MIB // 2})"
    holder.run(f"store.register_buffer({holder.base}, {2 * MIB})")
    assert holder.eval(put) < 0
    client.thaw()
    assert client.run("card.set(''); putting.join(); result = codes[0]") < 0
    eventually(lambda: holder.eval(put) == 0)
    assert client.eval(f"store.get_into('later', {client.device}, {2 * MIB})") == 3 * MIB // 2
    assert np.array_equal(client.get(client.device, MIB), noise(2 * MIB, 2)[:MIB])
    for end in client, holder:
        end.run("store.close()")


def test_child_forked_in_a_batch_gets_an_error(start_npus):
    initiator, target = ends = start_npus(APART)
    assert check_both_ways(ends) == "npu-roce"
    initiator.run("""
        import signal, threading
        def fork(*_):
            global child
            child = os.fork()
        signal.signal(signal.SIGALRM, fork)
        card.set("link_stall")
        threading.Timer(0.6, card.set, [""]).start()
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    """)
    assert initiator.run(f"""
        code = engine.transfer_sync_write({target.name!r}, {initiator.device}, {target.device}, 64)
        if not child:
            os._exit(-code)
        result = code, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """) == [0, 1]


def test_port_whose_connection_lives_is_not_taken_again(start_npus, capfd):
    """The target has three ports of its own, and one for each of three peers."""
    first, *_ = [free_port() for _ in range(6)]
    ports = {"MC_MIN_RPC_PORT": str(first), "MC_MAX_RPC_PORT": str(first + 5)}
    [target] = start_npus((0,), env=ports)
    for initiator in start_npus((1, 2, 3)):
        assert initiator.move(target, True, blocks_of(initiator, target)) == "npu-roce"
    assert capfd.readouterr().err == ""


def test_batch_behind_a_slow_new_connection_takes_the_next_path(start_npus):
    initiator, target = ends = start_npus(APART, env={"KVFERRY_TIMEOUT": "4"})
    assert check_both_ways(ends) == "npu-roce"
    later = initiator.run(
        f"result = card.allocate({2 * MIB}); native.register([result], [{2 * MIB}])"
    )
    initiator.set("slow_connect")
    before = listening_ports(target)
    move = prepared(target, True, [later], [target.device], [KIB])
    initiator.run(f"transfer = native.spawn({move}, None)")
    eventually(lambda: listening_ports(target) - before)
    assert initiator.move(target, True, blocks_of(*ends)) == "tcp"
    initiator.set("")
    assert initiator.eval("cards.attempt(transfer.wait)") is None


def test_target_that_is_frozen_before_a_new_connection_does_not_keep_the_initiators_memory(
    start_npus,
):
    initiator, target = ends = start_npus(APART, env={"KVFERRY_TIMEOUT": "2"})
    assert check_both_ways(ends) == "npu-roce"
    later = initiator.run(
        f"result = card.allocate({2 * MIB}); native.register([result], [{2 * MIB}])"
    )
    target.freeze()
    assert "TimedOut" in initiator.move(target, True, [(later, target.device, KIB)])
    assert initiator.eval(f"cards.attempt(lambda: native.unregister([{initiator.device}]))") is None
    target.thaw()
