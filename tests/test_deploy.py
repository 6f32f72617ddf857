"""The files of deploy/: each checked by its own tool, and their commands run in namespaces."""

import json
import math
import re
import shlex
import signal
import subprocess
from contextlib import ExitStack
from urllib.parse import urlencode

import kubernetes_validate
import pytest
import yaml

import kvferry
from disks import put_all, readable, values
from peers import eventually
from pods import DEPLOY, TOKEN, Cluster, Container, program, read_manifests
from services import ask, is_listening

ALERTS = DEPLOY / "prometheus/alerts.yaml"
RULES = yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]
# For each alert, series of one sample a minute: in a sound pool, and in one that needs the alert.
SERIES = {
    "KvferryNoLeader": {
        'master_is_leader{namespace="a"}': ("1x30", "1x10"),
        'master_is_leader{namespace="b"}': ("1x30",) * 2,
    },
    "KvferryNoHolders": {
        "master_is_leader": ("1x30",) * 2,
        "master_active_clients": ("2x30", "0x30"),
    },
    "KvferryHolderSilent": {'master_lost_objects_total{cause="silent"}': ("5x30", "0x25 5x5")},
    "KvferryObjectsLost": {'master_lost_objects_total{cause="died"}': ("5x30", "0x25 5x5")},
    "KvferryPutsRefused": {"master_put_start_alloc_failures_total": ("5x30", "0+1x30")},
    "KvferryReplicasMissing": {"master_under_replicated_keys": ("0x25 9x5", "9x30")},
    "KvferryDiskTakesNoWrites": {"master_disks_without_writes": ("0x28 1x2", "1x30")},
    "KvferryDiskBehind": {"master_disk_dropped_objects_total": ("5x30", "0+1x30")},
    "KvferryDiskDamaged": {"master_disk_damaged_replicas_total": ("0x30", "0x25 1x5")},
    "KvferryTransfersFail": {
        "kvferry_transfer_errors_total": ("0+1x30", "0+10x30"),
        "kvferry_transfer_seconds_count": ("0+100x30",) * 2,
    },
}


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def here(network, monkeypatch):
    """The host of the test itself, which has the token."""
    monkeypatch.setenv("KVFERRY_TOKEN", TOKEN)
    with network.add_host().entered() as host:
        yield host


def launch(stack, *command):
    stack.callback(stack.enter_context(subprocess.Popen(list(map(str, command)))).kill)


def assert_all_come_back(master, objects):
    with kvferry.Store(master) as store:
        eventually(lambda: readable(store, objects) == set(objects), pause=0.1)


@pytest.mark.parametrize("name", ["master.yaml", "elected-masters.yaml", "nodes.yaml"])
def test_manifests_fit_the_schema_of_kubernetes(name):
    manifests = read_manifests(name)
    assert [kubernetes_validate.validate(it, "1.34", strict=True) for it in manifests]
    workload = next(it for it in manifests if "template" in it.get("spec", {}))
    workload["spec"]["template"]["spec"]["containers"][0]["readynessProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(workload, "1.34", strict=True)


def test_pool_with_one_master_outlasts_the_deletion_of_every_pod(here, network, tmp_path, stack):
    names = yaml.safe_load((DEPLOY / "kubernetes/kustomization.yaml").read_text())["resources"]
    cluster = Cluster(read_manifests(*names), network, tmp_path, stack)
    nodes = cluster.start("kvferry-node")
    assert [(it.passes("liveness"), it.passes("readiness")) for it in nodes] == [(True, False)] * 2
    [master] = cluster.start("kvferry-master")
    for pod in master, *nodes:
        pod.wait_until_ready()
    objects = values(200)
    with kvferry.Store(master.host.address) as store:
        put_all(store, objects)
        assert store.remove("key0") and objects.pop("key0")

    # The nodes stay alive without their master, and find it again under its name.
    master.delete()
    assert nodes[0].passes("liveness") and not nodes[0].passes("readiness")
    master.start()
    for pod in master, *nodes:
        pod.wait_until_ready()
    assert_all_come_back(master.host.address, objects)

    for pod in *nodes, master:
        pod.delete()
    for pod in master, *nodes:
        pod.start()
    for pod in master, *nodes:
        pod.wait_until_ready()
    assert_all_come_back(master.host.address, objects)
    with kvferry.Store(master.host.address) as store:
        assert store.get("key0") is None


def test_elected_masters_fail_over_and_the_dashboard_has_data(
    here, network, tmp_path, stack, start_peer
):
    cluster = Cluster(
        read_manifests("elected-masters.yaml", "nodes.yaml"), network, tmp_path, stack
    )
    cluster.publish("etcd", here.address)
    masters, nodes = cluster.start("kvferry-master"), cluster.start("kvferry-node")
    urls = [f"--{it}-client-urls=http://{here.address}:2379" for it in ("listen", "advertise")]
    launch(stack, "etcd", f"--data-dir={tmp_path}/etcd", "--logger=zap", "--log-level=error", *urls)
    for pod in *masters, *nodes:
        pod.wait_until_ready()
    address, objects = f"etcd://{here.address}:2379", values(200)
    with kvferry.Store(address) as store:
        put_all(store, objects)
    [leader] = [it for it in masters if it.get("/role")[1] == "leader"]
    leader.delete()
    leader.start()
    assert_all_come_back(address, objects)

    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
    config |= {"global": {"scrape_interval": "250ms"}, "rule_files": [str(ALERTS)]}
    for job, pods in zip(config["scrape_configs"], (masters, nodes), strict=False):
        job["static_configs"] = [{"targets": [it.metrics_address for it in pods]}]
    (tmp_path / "prometheus.yaml").write_text(yaml.safe_dump(config))
    flags = f"--config.file={tmp_path}/prometheus.yaml", f"--storage.tsdb.path={tmp_path}/tsdb"
    launch(stack, "prometheus", "--web.listen-address=127.0.0.1:9090", "--log.level=warn", *flags)
    server = start_peer(host=here.address, env={"KVFERRY_METRICS": "9400"})
    server.run(f"import kvferry, uuid; store = kvferry.Store({address!r})")

    def has_data(query):
        query = query.replace("$__rate_interval", "1m").replace("$namespace", ".*")
        status, text = ask(9090, "/api/v1/query?" + urlencode({"query": query}))
        assert status in (200, 503), text
        series = json.loads(text)["data"]["result"] if status == 200 else []
        return bool(series) and all(math.isfinite(float(it["value"][1])) for it in series)

    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += re.findall(r"\b(?:master|kvferry)_\w+", " ".join(rule["expr"] for rule in RULES))

    def all_have_data():
        server.run("key = uuid.uuid4().hex; store.exists_many([key, 'key1']); store.put(key, b'x')")
        queries[:] = [it for it in queries if not has_data(it)]
        print(queries)
        return not queries

    assert len(queries) > 40 and not has_data("master_no_such_metric")
    eventually(all_have_data, seconds=40, pause=0.5)


def test_each_alert_fires_when_it_should_and_not_otherwise(tmp_path):
    assert list(SERIES) == [rule["alert"] for rule in RULES]
    cases = [
        {
            "input_series": [{"series": name, "values": it[fires]} for name, it in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}", alertstate="firing"}})',
                    "eval_time": "30m",
                    "exp_samples": [{"labels": "{}", "value": 1}] * fires,
                }
            ],
            "interval": "1m",
        }
        for alert, series in SERIES.items()
        for fires in (0, 1)
    ]
    (tmp_path / "cases.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": cases}))
    subprocess.run(
        ["promtool", "check", "config", DEPLOY / "prometheus/prometheus.yaml"], check=True
    )
    subprocess.run(["promtool", "test", "rules", tmp_path / "cases.yaml"], check=True)


def test_units_pass_systemds_check():
    sandbox = ["bwrap", "--dev-bind", "/", "/", "--tmpfs", "/usr/local/bin"]
    sandbox += "--ro-bind", program(), "/usr/local/bin/kvferry"
    command = [*sandbox, "systemd-analyze", "verify", *DEPLOY.glob("systemd/*.service")]
    done = subprocess.run(command, capture_output=True, text=True)
    # An unknown setting is only a warning, which names the unit.
    assert done.returncode == 0 and "kvferry" not in done.stderr, done.stderr


def test_commands_of_the_units_keep_a_pool_through_a_reboot(here, tmp_path, stack):
    env = dict(
        re.findall(r"^(\w+)=(.*)", (DEPLOY / "systemd/environment").read_text(), re.MULTILINE)
    )
    env |= {"KVFERRY_TOKEN": TOKEN, "MASTER": f"{here.address}:50051"}

    def start(name):
        unit = (DEPLOY / f"systemd/kvferry-{name}.service").read_text()
        settings = dict(re.findall(r"^(\w+)=(.*)", unit, re.MULTILINE))
        command = shlex.split(re.sub(r"\$\{?(\w+)}?", lambda it: env[it[1]], settings["ExecStart"]))
        volumes = {f"/var/lib/{settings['StateDirectory']}": tmp_path / "state"}
        running = Container(here, command, env, 10001, volumes, "/etc/hosts")
        stack.callback(running.kill)
        return running

    objects = values(50)
    for is_first_boot in True, False:
        master, node = start("master"), start("node")
        eventually(lambda: ask(9300, "/readyz")[0] == 200, pause=0.1)
        if is_first_boot:
            with kvferry.Store(env["MASTER"]) as store:
                put_all(store, objects)
        assert_all_come_back(env["MASTER"], objects)
        for running in node, master:
            running.signal(signal.SIGTERM)
            assert running.process.wait(30) == 0
        assert not is_listening(9300)
