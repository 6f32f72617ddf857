"""What a put's success promises, through restarts and drains."""

import json
import subprocess
import threading
import time

import pytest

import kvferry
import pools
from peers import HOST, KIB, MIB, eventually, noise
from pools import PROGRAMS, Master, Node
from services import Etcd

NO_EVICTION = "--eviction_high_watermark_ratio=1.0", "--eviction_ratio=0.0"
KEYS = [f"key{number}" for number in range(40)]
VALUES = [noise(64 * KIB, seed).tobytes() for seed in range(len(KEYS))]


def losses(master):
    counts = {name.split('"')[1]: n for name, n in master.metrics().items() if "lost_obj" in name}
    return {cause: count for cause, count in counts.items() if count}


def run(master, *words):
    command = PROGRAMS / "kvferry", *words, f"--master={master.address}"
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("flags", "options", "ending"),
    [
        ((), {"pin": "hard"}, "kill"),
        ((), {"replace": True}, "kill"),
        (NO_EVICTION, {}, "kill"),
        ((), {}, "terminate"),
    ],
)
def test_put_outlasts_a_master_that_ends_right_after_it(
    start_service, join, flags, options, ending
):
    master = start_service(Master, *flags)
    store = join(master, 16 * MIB)
    for round in range(3):
        keys = [f"{round}-{key}" for key in KEYS]
        assert all(store.put_many(keys, VALUES, **options))
        getattr(master.process, ending)()
        master.process.wait()
        master.start()
        # With no wait: a miss would be a wrong answer.
        assert store.get_many(keys) == VALUES


def test_master_keeps_its_state_with_no_setting(join, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with kvferry.Master(f"{HOST}:{pools.free_port()}") as master:
        join(master, MIB).close()
    [folder] = (tmp_path / "kvferry").iterdir()
    assert {path.name for path in folder.iterdir()} == {"head.kvstate", "roster.kvstate"}
    assert not any(path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir()))


def test_folder_that_was_named_and_is_unusable_is_an_error(start_service, tmp_path):
    start_service(Master, f"--state_dir={tmp_path}")
    flags = "--port=0", "--metrics_port=0", f"--state_dir={tmp_path}"
    done = subprocess.run(
        [PROGRAMS / "kvferry", "master", *flags], capture_output=True, check=False
    )
    assert done.returncode == 1 and b"another master uses it" in done.stderr


def test_full_pool_that_does_not_evict_refuses_puts(start_service, start_store):
    store = start_store(start_service(Master, *NO_EVICTION), 32 * MIB)
    codes = [store.put(str(number), bytes(MIB)) for number in range(60)]
    assert codes == [0] * 32 + [-200] * 28
    assert store.batch_is_exist(list(map(str, range(60)))) == [1] * 32 + [0] * 28
    assert store.upsert("0", b"x" * MIB) == -200 and store.get("0") == bytes(MIB)


def test_object_in_pieces_is_read_whole_also_from_a_new_master(master, join):
    store, keys, value = (
        join(master, 16 * MIB),
        list(map(str, range(256))),
        noise(2 * MIB).tobytes(),
    )
    assert all(store.put_many(keys, [VALUES[0]] * 256)) and all(store.exists_many(keys[::30]))
    store.put("long", value, pin="hard")
    assert store.get("long") == value and store.get_many(keys[::30]) == [VALUES[0]] * 9
    master.kill()
    master.start()
    assert store.get("long") == value


def test_long_keys_count_against_the_pool(master, join):
    store = join(master, MIB)
    for number in range(200):
        store.put(f"{number:065536}", b"x")
    assert master.metrics()["master_key_count"] == 16
    with pytest.raises(kvferry.InvalidInputError, match="64 MiB"):
        store.exists_many(["k" * MIB] * 100_000)


def test_put_does_not_depend_on_a_writer_that_dies(master, peer, start_peer, join):
    pools.join(peer, master, 16 * MIB)
    writer, store = start_peer(env={"KVFERRY_SAME_HOST": "0"}), join(master)
    pools.join(writer, master)
    peer.freeze()
    writer.start("store.put('key', b'first')")
    eventually(lambda: master.metrics()["master_operations"])
    writer.freeze()
    peer.thaw()
    store.put("key", b"second")
    writer.kill()
    assert store.get("key") == b"second"


def test_pinned_value_outlasts_a_long_pause_of_its_holder(start_service, peer, join):
    master = start_service(Master, "--client_ttl=4")
    pools.join(peer, master, MIB)
    store = join(master)
    store.put("key", b"pinned", pin="hard")
    join(master, MIB)
    peer.freeze()
    time.sleep(2.5)
    for call in lambda: store.put("key", b"plain"), lambda: store.exists("key"):
        with pytest.raises(kvferry.TransferError, match="does not answer"):
            call()
    eventually(lambda: losses(master) == {"silent": 1}, pause=0.1)
    peer.thaw()
    assert eventually(lambda: store.get("key")) == b"pinned"


def test_holder_whose_name_another_has_taken_leaves_the_pool(capfd, start_service, start_engine):
    master, etcd = start_service(Master), start_service(Etcd)
    with kvferry.Store(master.address, segment=MIB, engine=start_engine("x", metadata=etcd.url)):
        start_engine("x", metadata=etcd.url)
        eventually(lambda: not master.segments(), pause=0.1)
    assert "out of the pool for now: another engine has taken the name" in capfd.readouterr().err


def test_rolling_restart_loses_no_key_and_fails_no_call(master, start_service, join):
    nodes, store = [start_service(Node, master) for _ in range(3)], join(master)
    assert all(store.put_many(KEYS, VALUES))
    is_over, faults, written = threading.Event(), [], []

    def keep_calling():
        while not is_over.wait(0.005):
            try:
                store.put(f"new{len(written)}", b"value")
                written.append(f"new{len(written)}")
                faults.extend(["wrong"] * (store.get_many(KEYS) != VALUES))
            except kvferry.Error as error:
                faults.append(error)

    caller = threading.Thread(target=keep_calling)
    caller.start()
    for node in nodes:
        node.process.terminate()
        assert node.process.wait() == 0
        node.start()
    is_over.set()
    caller.join()
    assert (faults, losses(master)) == ([], {})
    assert set(store.get_many(written)) == {b"value"}


def test_close_moves_what_may_not_be_evicted_and_the_rest_is_counted(master, join):
    leaving = join(master, MIB)
    leaving.put("pinned", b"value", pin="hard")
    leaving.put("loose", b"value")
    staying = join(master, MIB)
    leaving.close()
    assert staying.get_many(["pinned", "loose"]) == [b"value", None]
    assert losses(master) == {"left": 1}
    assert "Lost      1 left, 0 died" in run(master, "status").stdout


def test_close_also_moves_them_under_elected_masters(start_service, join):
    pool = pools.Elected(start_service, count=1)
    leaving = join(pool, MIB)
    leaving.put("pinned", b"value", pin="hard")
    staying = join(pool, MIB)
    leaving.close()
    assert staying.get("pinned") == b"value"


def test_drain_command_moves_objects_or_says_why_not(master, join):
    first = join(master, 16 * MIB)
    assert all(first.put_many(KEYS, VALUES))
    assert "no segment is called" in run(master, "drain", "nobody").stderr
    assert "room for 40 objects" in run(master, "drain", first.name).stderr
    other, target = join(master, 16 * MIB), join(master, 16 * MIB)
    assert "Moved 40 objects" in run(master, "drain", first.name, "--to", target.name).stdout
    first.close(), other.close()
    assert target.get_many(KEYS) == VALUES


def test_mooncakes_drain_jobs(master, join):
    def ask(method, path, body=None):
        status, reply = master.ask(method, f"/api/v1/drain_jobs{path}", body)
        return status, json.loads(reply)

    first = join(master, 16 * MIB)
    assert all(first.put_many(KEYS, VALUES))
    join(master, 16 * MIB)
    assert [ask("POST", "", "{")[0], ask("GET", "/query?job_id=1-2")[0]] == [400, 404]
    job = "?job_id=" + ask("POST", "", json.dumps({"segments": [first.name]}))[1]["job_id"]
    eventually(lambda: ask("GET", f"/query{job}")[1]["status_name"] == "SUCCEEDED", pause=0.05)
    assert ask("GET", f"/query{job}")[1]["migrated_bytes"] == 40 * 64 * KIB
    assert ask("POST", f"/cancel{job}")[1]["status"] == "CANCELED"
    first.put("later", b"value", prefer=[first.name])
    assert master.metrics()[f'segment_allocated_bytes{{segment="{first.name}"}}'] == 8
