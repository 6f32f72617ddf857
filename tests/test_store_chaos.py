"""Real masters, holders and etcd are killed and frozen while clients check every read."""

import random
import time
from collections import Counter, defaultdict

import pools
from peers import MIB, eventually
from services import Etcd
from store_calls import config

ROUND_COUNT, HOLDER_COUNT, MISSING = 2, 3, -704


def value_of(number):
    return number.to_bytes(8, "big") * (1 + number % 99_991)


def work(store, seed, flags):
    """Each client has keys of its own, so it knows which of their values it may still read.

    The first of `flags` stops it, and it sets the second whenever a call succeeds.
    """
    rng, counts = random.Random(seed), Counter()
    # The value of a call that failed may arrive at any time.
    stored, doubtful = defaultdict(set), defaultdict(set)
    while not flags[0]:
        key, number = f"{seed}-{rng.randrange(60)}", rng.getrandbits(64)
        # A removal may have to wait, so the first client makes none.
        call = rng.choice(["get", "get", "put", "put", "upsert", "remove"][: 6 if seed else 4])
        if call == "get" and (value := store.get(key)):
            number = int.from_bytes(value[:8], "big")
            assert number in stored[key] | doubtful[key] and value == value_of(number), key
            doubtful[key].discard(number)
            stored[key].add(number)
        elif call == "remove" and store.remove(key, True) in (0, MISSING):
            stored[key].clear()
        elif call in ("put", "upsert"):
            if getattr(store, call)(key, value_of(number), config(replica_num=1 + number % 2)):
                doubtful[key].add(number)
                continue
            stored[key] = {number} | (stored[key] if call == "put" else set())
        else:
            time.sleep(0.01)
            continue
        counts[call] += 1
        flags[1] = 1
        time.sleep(0.005)
    return counts


def afflict(victims, rng):
    """A fault often comes before the pool is over the last."""
    for victim in victims:
        is_killed = not isinstance(victim, Etcd) and rng.random() < 0.6
        victim.kill() if is_killed else victim.freeze()
        time.sleep(rng.uniform(0, 2))
        victim.start() if is_killed else victim.thaw()


def test_clients_read_only_what_they_may(start_service, start_peer, start_store):
    cluster = pools.Elected(start_service)
    holders = [start_service(pools.Node, cluster) for _ in range(HOLDER_COUNT)]
    clients = [start_peer(env={"KVFERRY_SAME_HOST": setting}) for setting in "010"]
    for client in clients:
        pools.join(client, cluster)
    for seed, client in enumerate(clients):
        client.start(f"from test_store_chaos import work; result = work(store, {seed}, memory)")
    rng = random.Random(1)
    for _ in range(ROUND_COUNT):
        time.sleep(1)
        afflict([rng.choice(holders), cluster.leader(), cluster.etcd, rng.choice(holders)], rng)
        for client in clients:
            client.memory[1] = 0
            eventually(lambda flags=client.memory: flags[1], seconds=40)
    time.sleep(1)
    for client in clients:
        client.memory[0] = 1
    counts = sum((Counter(client.result()) for client in clients), Counter())
    assert min(counts[call] for call in ("get", "put", "upsert", "remove")) > 10, counts

    def is_whole_and_empty():
        metrics = cluster.leader().metrics()
        return store.remove_all(force=True) >= 0 and (
            metrics["master_total_capacity_bytes"] == HOLDER_COUNT * 16 * MIB
            and metrics["master_allocated_bytes"] == 0
        )

    store = start_store(cluster)
    eventually(is_whole_and_empty, pause=0.2)
