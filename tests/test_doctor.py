"""`kvferry doctor` on sound and on faulty set-ups."""

import json
import re

import pytest

import kvferry
from doctor import examine
from peers import HOST, MIB
from pools import join
from services import Http


def test_missing_hardware_is_no_failure():
    report = examine()
    assert not re.search("^(failure|warning) (?!memlock)", report, re.MULTILINE)
    for line in "ok same-host", "ok python", " memlock: ", " devices: ", " rdma: ":
        assert line in report


def test_simulated_devices_are_found(simulator, vendor):
    report = examine(LD_LIBRARY_PATH=str(simulator.build(vendor).parent))
    assert f"ok devices: {'CUDA' if vendor == 'cuda' else 'ACL'} works" in report


def test_wrong_settings_are_named():
    assert 'failure settings: MC_MTU is "1500"' in examine(MC_MTU="1500")
    assert re.search("warning same-host.*KVFERRY_SAME_HOST", examine(KVFERRY_SAME_HOST="0"))


def test_other_mooncake_is_a_failure_only_where_it_wins(tmp_path):
    (tmp_path / "mooncake").mkdir()
    (tmp_path / "mooncake/__init__.py").touch()
    assert "ok python" in examine(PYTHONPATH=str(tmp_path))
    report = examine(PYTHONPATH=str(tmp_path), KVFERRY_AS_MOONCAKE="0")
    assert f'failure python: `import mooncake` gives "{tmp_path}' in report


def test_path_to_a_peer_is_explained(start_peer, mooncake_python):
    assert "is kvferry and is reached by cross-memory" in examine("--peer", start_peer().name)
    report = examine("--peer", start_peer(env={"KVFERRY_SAME_HOST": "0"}).name)
    assert "reached by tcp" in report and "the peer has it off" in report and "not rdma" in report
    assert "the peer is not kvferry" in examine("--peer", start_peer(mooncake_python).name)


def test_no_path_is_claimed_for_a_peer_without_memory():
    with kvferry.Engine(HOST) as empty:
        report = examine("--peer", empty.name)
    assert "so no path was tested" in report and "is reached by" not in report


def test_peer_that_fails_gets_its_remedy(start_peer):
    # Outside the usual range, so that no other engine takes its port once it is killed.
    ports = {"MC_MIN_RPC_PORT": "18000", "MC_MAX_RPC_PORT": "18100"}
    peer = start_peer(env={"KVFERRY_TOKEN": "hush"} | ports)
    assert re.search("failure peer.*KVFERRY_TOKEN", examine("--peer", peer.name))
    assert "ok peer" in examine("--peer", peer.name, KVFERRY_TOKEN="hush")
    peer.kill()
    assert re.search("failure peer.*two ports are open", examine("--peer", peer.name))


def test_listed_peer_is_found(start_peer, start_service):
    url = start_service(Http).url
    start_peer(host="decode", metadata=url)
    assert 'ok peer: "decode"' in examine("--peer", "decode", "--metadata", url)


def test_master_and_its_holders_are_tested(master, peer):
    assert "warning master: every put fails" in examine("--master", master.address)
    join(peer, master, MIB)
    assert re.search("ok master.*segments: 1.*\nok holder", examine("--master", master.address))
    assert re.search("failure master.*--rpc_port", examine("--master", f"{HOST}:{master.port}"))


def test_config_files_are_read_as_clients_keep_them(master, tmp_path):
    settings = {"master_server_address": master.address, "global_segment_size": " 4 GB"}
    lmcache = f"chunk_size: 256\nextra_config:\n  mooncake_master_server_addr: {master.address}\n"
    for text in "\ufeff" + json.dumps(settings, indent="\t").replace("\n", "\r\n"), lmcache:
        (path := tmp_path / "config").write_text(text)
        report = examine("--config", path)
        assert "ok config" in report and "ok master" in report and "warning master" not in report


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"global_segment_size": "4 GG"}', 'global_segment_size is "4 GG"'),
        ('{"global_segment_size": 4}', "at least 1 MiB"),
        ('{"protocol": "rmda"}', '"rmda"'),
        ('{"protocol": "tcp",}', "line 1"),
        ("{}", "add master_server_address"),
    ],
)
def test_faulty_config_file_is_explained(tmp_path, text, cause):
    (path := tmp_path / "config").write_text(text)
    assert re.search(f"failure config.*{cause}", examine("--config", path))


def test_wrong_file_is_not_quoted(tmp_path):
    (path := tmp_path / "env").write_text("KVFERRY_TOKEN=hush\n")
    report = examine("--config", path)
    assert "no table of JSON or YAML" in report and "hush" not in report
