"""`kvferry master`, `node` and `replay`."""

import json
import socket
import subprocess
from urllib.parse import quote

import pytest

import pools
from mooncake.store import MooncakeDistributedStore
from peers import HOST, KIB, MIB, eventually, noise
from pools import PROGRAMS, put
from services import free_port

GREETING = b"kvstor\x05\x00"


def kvferry(*arguments):
    command = [PROGRAMS / "kvferry", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_endpoints_show_the_pool(master, start_store):
    name, key = 'h"o\\st:1', "a\nb&c"
    store = MooncakeDistributedStore()
    helper = start_store(master)._joined.engine
    assert store.setup(*pools.setup_arguments(master, MIB, name), helper) == 0
    assert store.put(key, b"value") == 0 and store.batch_is_exist([key, "no"]) == [1, 0]
    assert (master.segments(), master.text("/get_all_keys")) == ([name], "a\\nb&c\n")
    assert json.loads(master.text("/health"))["status"] == "ok" and master.text("/role") == "leader"
    [replica] = json.loads(master.text(f"/query_key?key={quote(key)}"))["data"]
    assert replica["size_"] == 5
    both = json.loads(master.text(f"/batch_query_keys?keys=no,{quote(key)}"))["data"]
    assert both[key]["values"] == [replica] and not both["no"]["ok"]
    status, body = master.ask("GET", "/query_key?key=no")
    assert (status, json.loads(body)["error_code"]) == (404, -704)
    assert str(MIB) in master.text(f"/query_segment?segment={quote(name)}")
    assert store.get(key) == b"value"
    assert "Keys: 1" in master.text("/metrics/summary")
    expected = {
        "master_key_count": 1,
        'segment_total_capacity_bytes{segment="h\\"o\\\\st:1"}': MIB,
        'master_value_size_bytes_bucket{le="+Inf"}': 1,
        "master_put_end_requests_total": 1,
        "mem_cache_nums_": 1,
        "mem_cache_hit_bytes_total": 5,
        "valid_get_nums_": 1,
        "master_batch_exist_key_failed_items_total": 1,
    }
    assert expected.items() <= master.metrics().items()
    store.close()


@pytest.mark.parametrize("source", ["flags", "yaml", "json"])
def test_flags_are_taken_as_mooncake_takes_them(start_service, tmp_path, capfd, source):
    port, path = free_port(), tmp_path / "master.conf"
    settings = {
        "enable_http_metadata_server": True,
        "http_metadata_server_host": HOST,
        "http_metadata_server_port": port,
        "eviction_high_watermark_ratio": 0.5,
        "enable_offload": True,
        "enable_cxl": True,
        "enable_ha": False,
    }
    yaml = "".join(f"{name}: {json.dumps(value)}\r\n" for name, value in settings.items())
    path.write_text(yaml if source == "yaml" else json.dumps(settings, indent="\t"), "utf-8-sig")
    flags = [
        *("--enable_http_metadata_server", f"-http_metadata_server_host={HOST}"),
        *("--http-metadata-server-port", port, "--eviction_high_watermark_ratio", 0.5),
        *(
            "--enable_offload",
            "--enable_cxl",
            "--enable_ha=false",
            "--noallow_evict_soft_pinned_objects",
        ),
    ]
    master = start_service(pools.Master, *(flags if source == "flags" else ["-config_path", path]))
    log = capfd.readouterr().err
    assert "have no effect in kvferry, and can be removed: --enable_cxl\n" in log
    assert "enable_ha" not in log and "enable_offload" not in log

    store, url = MooncakeDistributedStore(), f"http://{HOST}:{port}/metadata"
    assert store.setup(HOST, url, MIB, 0, "tcp", "", master.address) == 0
    assert put(store, "k", noise(600 * KIB)) == 0
    eventually(lambda: master.metrics()["master_evicted_key_count"] == 1)
    store.close()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["master", "--eviction_ratio=2"], "from 0 to 1"),
        (["master", "--default_kv_lease_ttl=soon"], "default_kv_lease_ttl"),
        (["master", "--config_path=absent.yaml"], "absent.yaml"),
        (["master", "--enable_ha"], "--etcd_endpoints"),
        (["master", "--rpc_prot=1"], "--rpc_port"),
        (["master", "--rpc_interface=none0"], "none0"),
        (["master", "--enable_ha", "--ha_backend_type=k8s"], '"k8s" are not provided'),
        (["master", "--enable_kv_events", "--port=0"], "--kv_events_bind_endpoint"),
        (["master", "--rpc_port"], "needs a value"),
        (["node", "--global_segment_size=4 GX"], "the unit must be"),
        (["node", "--tenant_id=_other"], "tenant_id"),
        (["node", "--port=0", "--disk_size=1GB"], "--disk"),
        (["replay", "absent.jsonl"], "absent.jsonl"),
    ],
)
def test_bad_flag_is_named(arguments, cause):
    done = kvferry(*arguments)
    assert done.returncode != 0 and cause in done.stderr


def test_version_starts_no_server():
    assert kvferry("master", "-version").stdout.startswith("kvferry-master ")


def test_node_leaves_the_pool_when_told_to_end(master, start_service):
    node = start_service(pools.Node, master)
    node.process.terminate()
    assert node.process.wait() == 0 and master.segments() == []


def test_master_drops_a_client_that_talks_nonsense(master, store):
    for words in [
        b"GET / HTTP/1.0\r\n\r\n",
        b"kvstor\x01\x00",
        GREETING + b"\xff\xff\xff\xff",
        GREETING + b"\x01\0\0\0\x63",
        GREETING + b"\x08\0\0\0\x82\x01\x81\x9a\xff\xff\xff\xff",
    ]:
        with socket.create_connection((HOST, master.rpc_port), 20) as line:
            line.sendall(words)
            assert line.recv(8, socket.MSG_WAITALL) == GREETING and line.recv(1) == b""
    assert store.put("k", b"x") == 0


def test_replay_counts_leading_blocks(tmp_path, master, start_service):
    # With room for two blocks, the third request finds only block 1, and the last finds none.
    trace, requests = tmp_path / "trace.jsonl", [[1, 2], [1, 3], [1, 2], [], [9, 1]]
    trace.write_text("".join(json.dumps({"hash_ids": ids}) + "\r\n" for ids in requests))
    common = "replay", trace, "--block-size=512KB", "--json"
    own = kvferry(*common, "--pool-size=1MB,4MB")
    start_service(pools.Node, master)
    running = kvferry(*common, "--master", master.address)
    rows = [json.loads(line) for line in (own.stdout + running.stdout).splitlines()]
    assert [(row["hits"], row["blocks"]) for row in rows] == [(2, 8), (3, 8), (3, 8)]
    assert [(row["lru_hit_ratio"], row["optimal_hit_ratio"]) for row in rows[:2]] == [
        (2 / 8, 3 / 8),
        (3 / 8, 3 / 8),
    ]
    assert master.metrics()["master_key_count"] == 0
    disk = "--disk", tmp_path / "disk", "--disk-size=16MB"
    row = json.loads(kvferry(*common, "--pool-size=1MB", *disk).stdout)
    assert row["hits"] == 3 and row["disk_reads"] > 0 and not any((tmp_path / "disk").iterdir())
    trace.write_text('{"hash_ids": [1]}\n{"ids": []}\n')
    assert "`hash_ids` at line 2" in kvferry(*common).stderr
