"""The commands and files of Mooncake's guides. Each runs in a network of its own."""

import json
import os
import re
import shlex
import subprocess
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

import mooncake
from disks import mounted
from mooncake.store import MooncakeDistributedStore
from peers import HOST, MIB, eventually, run_python
from pools import PROGRAMS
from services import Etcd, Http, ask, is_listening

ROOT = Path(__file__).parents[1]
METADATA = "http://127.0.0.1:8080/metadata"
MASTER = "mooncake_master --enable_http_metadata_server=true --http_metadata_server_port=8080"
SERVICE = "python -m mooncake.mooncake_store_service"


@pytest.fixture
def host(network):
    with network.add_host().entered() as host:
        yield host


@pytest.fixture
def launch(host, tmp_path):
    with ExitStack() as stack:

        def launch(command, **env):
            env = os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}"} | env
            process = stack.enter_context(
                subprocess.Popen(shlex.split(command), env=env, cwd=tmp_path)
            )
            stack.callback(process.kill)
            return process

        yield launch


def segments():
    status, body = ask(9003, "/get_segments_detail")
    return json.loads(body)["segments"] if status == 200 else []


def log_until(capfd, text):
    parts = []
    eventually(lambda: parts.append(capfd.readouterr().err) or text in "".join(parts), pause=0.05)
    return "".join(parts)


@pytest.mark.parametrize("source", ["variables", "file", "path"])
def test_store_service_lends_memory_and_serves_keys(launch, tmp_path, source):
    settings = {"local_hostname": "localhost", "metadata_server": METADATA, "protocol": "tcp"}
    settings |= {"master_server_address": "127.0.0.1:50051", "global_segment_size": "16mb"}
    (tmp_path / "store.json").write_text(f"// The pool\n{json.dumps(settings)}")
    flags, env = {
        "variables": (
            "",
            {
                "MOONCAKE_MASTER": "127.0.0.1:50051",
                "MOONCAKE_TE_META_DATA_SERVER": "P2PHANDSHAKE",
                "MOONCAKE_GLOBAL_SEGMENT_SIZE": "16mb",
                "MOONCAKE_LOCAL_BUFFER_SIZE": "0",
            },
        ),
        "file": ("--config=store.json -Dtenant_id=tenant-a", {}),
        "path": ("", {"MOONCAKE_CONFIG_PATH": "store.json"}),
    }[source]
    service = launch(f"{SERVICE} {flags} --port=8081", **env)
    launch(MASTER)
    assert ask(8081, "/api/put", "PUT", '{"key": "k", "value": "v"}')[0] == 200
    assert ask(8081, "/api/get/k") == (200, "v") and ask(8081, "/api/get/no")[0] == 404
    assert json.loads(ask(8081, "/api/exist/k")[1]) == {"exists": True}
    assert ask(9003, "/get_all_keys?tenant_id=tenant-a")[1] == ("k\n" if source == "file" else "")
    assert ask(8081, "/api/remove_all", "DELETE")[0] == 200
    for query, count in ("", 0), ("?force=true&tenant_id=other", 0), ("?force=true", 1):
        answer = json.loads(ask(9003, f"/api/v1/remove_all{query}", "POST")[1])
        assert answer == {"success": True, "removed_count": count}
    assert [it["size_bytes"] for it in segments()] == [16 * MIB]
    service.terminate()
    assert service.wait() == 0


def test_node_and_setup_wait_for_their_master_and_say_so(launch, host, capfd):
    folder = Path(mooncake.__file__).parent
    launch(
        f"{folder}/mooncake_client --enable_http_server=true", MOONCAKE_GLOBAL_SEGMENT_SIZE="16MB"
    )
    assert "waiting: " in log_until(capfd, "127.0.0.1:8080")
    assert ask(9300, "/health") == (503, '{"status":"not_initialized","code":1}')
    store, codes = MooncakeDistributedStore(), []
    setup = threading.Thread(
        target=lambda: codes.append(store.setup(HOST, METADATA, 0, MIB, "tcp", "", f"{HOST}:50051"))
    )
    setup.start()
    log_until(capfd, "waiting, for up to 90 s: ")
    launch(f"{folder}/{MASTER}")
    setup.join()
    eventually(lambda: ask(9300, "/health")[0] == 200)
    assert codes == [0] and store.put("k", b"x") == 0
    store.close()


def test_node_that_lends_nothing_is_ready(launch):
    launch("kvferry master")
    launch("kvferry node --global_segment_size=0 --enable_http_server")
    eventually(lambda: ask(9300, "/readyz") == (200, "ok\n"), pause=0.05)


def test_master_warns_if_its_state_would_go_with_its_container(launch, tmp_path, capfd):
    for name in "image", "layer", "work":
        (tmp_path / name).mkdir()
    layers = f"lowerdir={tmp_path}/image,upperdir={tmp_path}/layer,workdir={tmp_path}/work"
    with mounted(tmp_path / "root", "overlay", "-o", layers) as root:
        launch("kvferry master", XDG_STATE_HOME=str(root))
        assert "put --state_dir on a volume" in log_until(capfd, "service started")


def test_node_that_waits_ends_cleanly_on_sigterm(launch, capfd):
    node = launch("kvferry node --master 127.0.0.1:50051")
    log_until(capfd, "waiting: ")
    node.terminate()
    assert node.wait(5) == 0


def test_elected_master_serves_on_its_interface_alone(launch, host, start_service):
    etcd = start_service(Etcd)
    launch(
        "mooncake_master --enable-ha=true --ha-backend-type=etcd --cluster_id=prod "
        f"--ha-backend-connstring={HOST}:{etcd.port} --enable_oplog=true --rpc_interface=eth0"
    )
    eventually(lambda: ask(9003, "/ha_status") == (200, "serving"), pause=0.05)
    assert json.loads(ask(9003, "/leader")[1])["leader_address"] == f"{host.address}:50051"
    assert not is_listening(50051)
    launch(
        f"mooncake_client --host={host.address} --metadata_server=P2PHANDSHAKE "
        f"--master_server_address={etcd.url} --global_segment_size=16MB --threads=4",
        MC_STORE_CLUSTER_ID="prod",
    )
    [segment] = eventually(segments, pause=0.05)
    status = json.loads(ask(9003, f"/api/v1/segments/status?segment={segment['segment_name']}")[1])
    assert status["status_name"] == "OK"


def test_settings_without_effect_share_one_warning(launch, tmp_path, capfd):
    (tmp_path / "master.json").write_text("""{
        /* As people write it. */ "rpc_port": 50052.0, // The second master.
        "rpc_thread_num": 4, "client_live_ttl_sec": 60, "enable_ha": false, "root_fs_dir": "",
        "etcd_endpoints": "http://localhost:2379", "enable_multi_tenants": false
    }""")
    launch("mooncake_master -v=1 --config_path=master.json", MC_SLICE_SIZE="1", MC_MTU="1024")
    log = log_until(capfd, "Master service started on port 50052")
    assert re.findall("can be removed: (.*)", log) == ["--rpc_thread_num, --v, MC_SLICE_SIZE"]
    code = """
        from mooncake.engine import TransferEngine
        TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    """
    assert "can be removed: MC_SLICE_SIZE\n" in run_python(code, MC_SLICE_SIZE="1").stderr


def test_variables_that_get_no_warning_are_those_that_the_code_reads():
    listing = ROOT / "cli/src/unused.rs"
    names = r"\b(?:MC|MOONCAKE_OFFLOAD)_[A-Z_]*[A-Z]\b"
    used = re.search('USED_VARIABLES: &str = "(.*?)"', listing.read_text(), re.DOTALL)[1]
    sources = [it for it in ROOT.glob("*/src/**/*.rs") if it != listing]
    read = {name for it in sources for name in re.findall(f'"({names})"', it.read_text())}
    assert read == set(re.findall(names, used))


def test_every_flag_of_mooncakes_programs_is_known(mooncake_python):
    folder = next(Path(mooncake_python).parents[1].glob("lib/*/site-packages/mooncake"))
    for program in "mooncake_master", "mooncake_client":
        text = subprocess.run([folder / program, "--help"], capture_output=True, text=True).stdout
        own = [it for it in text.split("Flags from ")[1:] if "gflags" not in it.split(":")[0]]
        flags = re.findall(r"^    -(\w+) ", "".join(own), re.MULTILINE)
        ours = subprocess.run([PROGRAMS / program, "--help"], capture_output=True, text=True).stdout
        others = [f"--{it}=1" for it in flags if f"--{it} " not in ours]
        # The parser names the first flag that it does not know.
        done = subprocess.run(
            [PROGRAMS / program, *others, "--last=1"], capture_output=True, text=True
        )
        assert len(flags) > 10 and "unexpected argument '--last'" in done.stderr


def test_help_names_the_real_default():
    done = subprocess.run([PROGRAMS / "mooncake_client", "--help"], capture_output=True, text=True)
    assert f"[default: {METADATA}]" in done.stdout and "P2PHANDSHAKE" not in done.stdout


def test_killed_clients_records_expire_and_a_living_ones_stay(start_service, start_peer):
    service = start_service(Http)
    service.put("mooncake/ram/of Mooncake's", "{}")
    start_peer(host="living", metadata=service.url)
    start_peer(host="killed", metadata=service.url).kill()
    eventually(
        lambda: all(service.records("living")) and not any(service.records("killed")), pause=0.2
    )
    assert service.get("mooncake/ram/of Mooncake's") == b"{}"


def test_patterns_may_be_long_or_look_ahead_but_not_take_for_ever(store, capfd):
    keys = [f"model@tp{number % 2}@{number:064x}" for number in range(64)]
    assert store.put_batch([*keys, "a" * 64], [b"x"] * 65) == 0
    assert store.remove_by_regex("|".join(keys[:16])) == 16
    assert store.remove_by_regex("^model@(?!tp1)") == 24
    assert store.remove_by_regex(".*@tp1@.*") == 24
    assert store.remove_by_regex(r"^(a|aa)*\1(?=b)") == -600
    assert "takes too long" in capfd.readouterr().err and store.is_exist("a" * 64) == 1
