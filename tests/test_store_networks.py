"""A pool whose hosts are network namespaces, on links that are slow or fail."""

import json
import os
import subprocess
import time
from contextlib import ExitStack

import pytest

from hosts import SUBNET
from peers import MIB, eventually
from pools import PROGRAMS

ENV = {"KVFERRY_TRUSTED_NETWORKS": SUBNET, "KVFERRY_SAME_HOST": "0"}
KEYS = [f"key{number}" for number in range(20)]


class Pool:
    def __init__(self, network, start_peer_on, stack, folder):
        self._start_peer_on, self._stack, self._folder = start_peer_on, stack, folder
        self.add_host, self.host = network.add_host, network.add_host()
        self.address = f"{self.host.address}:50051"

    def run(self, host, *command):
        with host.entered():
            process = subprocess.Popen(command, env=os.environ | ENV, cwd=self._folder)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def start_master(self, *flags, host=None):
        return self.run(host or self.host, PROGRAMS / "kvferry", "master", "--state_dir=.", *flags)

    def join(self, segment=0, host=None, name=None):
        """A process with a `store`, by default on a new host."""
        host = host or self.add_host()
        peer = self._start_peer_on(host, env=ENV, nbytes=MIB)
        peer.host, peer.segment = (
            host,
            peer.run(f"""
            import kvferry, time
            ours = kvferry.Engine({name or host.address!r})
            store = kvferry.Store({self.address!r}, segment={segment}, engine=ours)
            result = store.name

            def attempt(call):
                try:
                    return call()
                except kvferry.Error as error:
                    return type(error).__name__
        """),
        )
        return peer

    def status(self):
        with self.host.entered():
            command = PROGRAMS / "kvferry", "status", "--json", f"--master={self.address}"
            return json.loads(subprocess.check_output(command, env=os.environ | ENV))


@pytest.fixture
def pool(network, start_peer_on, tmp_path):
    with ExitStack() as stack:
        yield Pool(network, start_peer_on, stack, tmp_path)


def fill(client, options=""):
    client.run(f"for key in {KEYS}: store.put(key, key.encode(), {options})")


def found(client):
    """The keys that have their values, or the name of an error."""
    values = client.eval(f"attempt(lambda: [it and it.decode() for it in store.get_many({KEYS})])")
    return values if isinstance(values, str) else [value for value in values if value]


def await_keys(client, keys):
    def is_over():
        answer = found(client)
        assert answer == keys or isinstance(answer, str), "an outage reads as a miss"
        return answer == keys

    eventually(is_over, pause=0.1)


def test_busy_link_fails_no_call(pool):
    # The calls take several times as long as these.
    pool.start_master("--default_kv_lease_ttl=2s", "--put_start_discard_timeout_sec=2")
    for _ in range(3):
        pool.join(420 * MIB)
    client = pool.join()
    client.host.limit("1gbit")
    counts = client.run("""
        from concurrent.futures import ThreadPoolExecutor
        value = bytes(range(256)) * 4096
        def keys(batch):
            return [f"{batch}-{number}" for number in range(64)]
        def put(batch, **options):
            return sum(store.put_many(keys(batch), [value] * 64, **options))
        def get(_):
            return store.get_many(keys("thrice")).count(value)
        with ThreadPoolExecutor(16) as threads:
            result = [put("thrice", replicas=3), sum(threads.map(put, range(16)))]
            result.append(sum(threads.map(get, range(16))))
    """)
    assert counts == [64, 1024, 1024]


def test_removal_that_timed_out_does_not_arrive_once_the_link_heals(pool):
    pool.start_master()
    pool.join(16 * MIB)
    client = pool.join()
    fill(client)
    client.host.drop()
    assert client.eval("attempt(lambda: store.remove('key0'))") == "TimedOutError"
    client.host.heal()
    # The kernel would send the request again some 6.5 s after its first try.
    time.sleep(3)
    await_keys(client, KEYS)


def test_client_avoids_a_holder_that_it_cannot_reach_until_it_can(pool):
    pool.start_master()
    far, _, client = pool.join(4 * MIB), pool.join(4 * MIB), pool.join()

    def far_fill():
        return {it["name"]: it["used_bytes"] for it in pool.status()["segments"]}[far.segment]

    client.host.drop(f"ip daddr {far.host.address}")
    client.run(f"store.put('first', b'x', prefer=[{far.segment!r}])")
    start = time.monotonic()
    fill(client)
    assert time.monotonic() - start < 3, "it has waited for that holder again"
    eventually(lambda: far_fill() == 0)
    client.host.heal()
    eventually(lambda: client.run("store.put(str(time.time()), b'x')") or far_fill(), pause=0.1)


def test_holder_that_only_its_own_host_can_reach_is_reported_at_both_ends(capfd, pool):
    pool.start_master()
    pool.join(MIB, name="localhost")
    log = capfd.readouterr().err
    assert "other hosts cannot reach the segment" in log and "master is on another host" in log


def test_store_behind_nat_reaches_its_own_segment(pool):
    pool.start_master()
    holder = pool.join(MIB, name=SUBNET.replace(".0/24", ".200"))
    fill(holder)
    assert found(holder) == KEYS


def test_replicas_outlast_the_loss_of_a_host_with_several_ranks(pool):
    pool.start_master("--rebuild_rate=0")
    hosts = pool.add_host(), pool.add_host()
    ranks = [pool.join(MIB, host) for host in hosts for _ in range(2)]
    fill(ranks[0], "replicas=2")
    for rank in ranks[2:]:
        rank.kill()
    await_keys(ranks[0], KEYS)


def test_master_whose_link_is_down_loses_nothing(pool):
    pool.start_master("--client_ttl=3")
    pool.join(MIB), pool.join(MIB)
    client = pool.join()
    fill(client)
    pool.host.drop()
    time.sleep(8)
    pool.host.heal()
    await_keys(client, KEYS)
    assert not any(pool.status()["lost_objects"].values())


@pytest.mark.parametrize("has_state", [True, False])
def test_master_on_a_new_host_takes_over_or_counts_what_it_drops(pool, tmp_path, has_state):
    master = pool.start_master()
    holder, client = pool.join(MIB), pool.join()
    fill(client, "pin='hard'")
    pool.host.run("ip link set eth0 down")
    master.kill()
    master.wait()
    if not has_state:
        (tmp_path / "head.kvstate").unlink()
    time.sleep(3)
    address, pool.host = pool.host.address, pool.add_host()
    pool.host.run(f"ip address add {address}/24 dev eth0")
    for peer in holder, client:
        peer.host.run("ip neighbour flush all")
    pool.start_master()
    if has_state:
        await_keys(client, KEYS)
    else:
        eventually(lambda: pool.status()["lost_objects"]["unverified"] == len(KEYS), pause=0.2)


def test_holder_that_was_cut_off_gets_back_all_but_what_was_removed(pool):
    master = pool.start_master("--client_ttl=3")
    holder, client = pool.join(MIB), pool.join()
    fill(client)
    pool.join(MIB)
    holder.host.drop()
    start = time.monotonic()
    assert client.eval("store.remove('key0', force=True)")
    assert time.monotonic() - start < 5
    eventually(lambda: pool.status()["lost_objects"]["silent"] == len(KEYS) - 1, pause=0.2)
    client.run("store.remove('key1', force=True), store.put('key2', b'new', replace=True)")
    for _ in range(2):
        master.kill()
        master.wait()
        master = pool.start_master()
        pool.status()
    holder.host.heal()
    eventually(lambda: found(client) == ["new", *KEYS[3:]], pause=0.1)


def test_elected_masters_that_are_cut_off_lose_nothing(pool):
    origin = f"http://{pool.host.address}:2379"
    urls = (f"--{kind}-client-urls={origin}" for kind in ("listen", "advertise"))
    pool.run(pool.host, "etcd", "--logger=zap", "--log-level=error", "--unsafe-no-fsync", *urls)
    pool.address = f"etcd://{pool.host.address}:2379"
    hosts = pool.add_host(), pool.add_host()
    for host in hosts:
        pool.start_master("--enable_ha", f"--etcd_endpoints={pool.address}", host=host)
    holder, client = pool.join(MIB), pool.join()
    fill(client, "pin='hard'")
    pool.join(MIB)
    holder.host.drop()
    assert client.eval("store.remove('key0', force=True)")
    for host in hosts:
        host.drop()
    time.sleep(15)
    for host in holder.host, *hosts:
        host.heal()
    await_keys(client, KEYS[1:])
