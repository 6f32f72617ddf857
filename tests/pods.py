"""Runs the containers of deploy/kubernetes as a kubelet would, each on a host of `hosts.py`.

A container gets its manifest's arguments, variables, user and volumes, a read-only root and a pid
namespace. The program comes from this checkout's build, and not from an image.
"""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from peers import eventually
from services import ask

DEPLOY = Path(__file__).parents[1] / "deploy"
TOKEN = "the token of the Secret"


def read_manifests(*names):
    texts = ((DEPLOY / "kubernetes" / name).read_text() for name in names)
    return [manifest for text in texts for manifest in yaml.safe_load_all(text)]


def program():
    """`kvferry` without Python, as the image and the units have it."""
    return Path(os.environ.get("KVFERRY_PROGRAM") or pytest.fail("run the tests with scripts/test"))


class Container:
    """`kvferry` as process 1 and as `user`. It can write only to `volumes`, which map its paths."""

    def __init__(self, host, command, env, user, volumes, hosts_file):
        sandbox = "bwrap --unshare-pid --as-pid-1 --cap-add ALL --ro-bind / /"
        sandbox += " --dev /dev --proc /proc --tmpfs /var/lib --tmpfs /usr/local/bin"
        words = [*sandbox.split(), "--ro-bind", program(), "/usr/local/bin/kvferry"]
        words += "--ro-bind", hosts_file, "/etc/hosts"
        for path, folder in volumes.items():
            folder.mkdir(exist_ok=True)
            os.chown(folder, user, user)
            words += "--bind", folder, path
        words += "setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"
        words.append("--inh-caps=-all")
        with host.entered():
            env = {"PATH": "/usr/local/bin:/usr/bin:/bin"} | env
            self.process = subprocess.Popen([*words, *command], env=env, cwd="/")

    def signal(self, number):
        pid = self.process.pid
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(child), number)

    def kill(self):
        """The sandbox ends with the program, but the program would outlive a killed sandbox."""
        while self.process.poll() is None:
            self.signal(signal.SIGKILL)
            time.sleep(0.01)


class Cluster:
    def __init__(self, manifests, network, folder, stack):
        self.manifests, self.network, self.folder, self.stack = manifests, network, folder, stack
        self.hosts_file, self.addresses = folder / "hosts", {}
        self.hosts_file.touch()

    def find(self, name, *kinds):
        found = (it for it in self.manifests if it["metadata"]["name"] == name)
        return next(it for it in found if it["kind"] in kinds)

    def publish(self, name, address):
        self.addresses[name] = address
        self.hosts_file.write_text("".join(f"{at} {name}\n" for name, at in self.addresses.items()))

    def start(self, name):
        """All the pods of a workload."""
        workload = self.find(name, "StatefulSet", "Deployment")["spec"]
        pods = [Pod(self, f"{name}-{it}", workload) for it in range(workload["replicas"])]
        for pod in pods:
            pod.start()
        return pods


class Pod:
    def __init__(self, cluster, name, workload):
        self.cluster, self.name = cluster, name
        self.metadata, self.spec = workload["template"]["metadata"], workload["template"]["spec"]
        [self.container] = self.spec["containers"]
        self.claims = [it["metadata"]["name"] for it in workload.get("volumeClaimTemplates", [])]

    def start(self):
        """Each start is a new pod with a new address, on the same volumes."""
        cluster, image = self.cluster, (DEPLOY / "Containerfile").read_text()
        self.host = cluster.network.add_host()
        env = dict(re.findall(r"^ENV (\w+)=(.*)", image, re.MULTILINE))
        env |= {it["name"]: self._value_of(it["valueFrom"]) for it in self.container["env"]}
        command = json.loads(re.search("^ENTRYPOINT (.*)", image, re.MULTILINE)[1])
        for word in self.container["args"]:
            command.append(re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], word))
        mounts = self.container.get("volumeMounts", [])
        assert [it["name"] for it in mounts] == self.claims
        volumes = {it["mountPath"]: cluster.folder / f"{it['name']}-{self.name}" for it in mounts}
        user = self.spec["securityContext"]["runAsUser"]
        self.running = Container(self.host, command, env, user, volumes, cluster.hosts_file)
        cluster.stack.callback(self.running.kill)
        for it in cluster.manifests:
            if it["kind"] == "Service" and it["spec"]["selector"] == self.metadata["labels"]:
                cluster.publish(it["metadata"]["name"], self.host.address)

    def _value_of(self, source):
        match source:
            case {"fieldRef": {"fieldPath": "status.podIP"}}:
                return self.host.address
            case {"secretKeyRef": {"name": "kvferry", "key": "token"}}:
                return TOKEN
            case {"configMapKeyRef": {"name": name, "key": key}}:
                return self.cluster.find(name, "ConfigMap")["data"][key]
        raise AssertionError(source)

    @property
    def metrics_address(self):
        return f"{self.host.address}:{self.metadata['annotations']['prometheus.io/port']}"

    def get(self, path, port="http"):
        [number] = [it["containerPort"] for it in self.container["ports"] if it["name"] == port]
        return ask(number, path, host=self.host.address)

    def passes(self, probe):
        return self.get(**self.container[f"{probe}Probe"]["httpGet"])[0] == 200

    def wait_until_ready(self):
        eventually(lambda: self.passes("readiness"), pause=0.1)

    def delete(self):
        """It must end well within its grace period. Its address then answers nothing."""
        self.running.signal(signal.SIGTERM)
        assert self.running.process.wait(self.spec["terminationGracePeriodSeconds"]) == 0
        self.host.drop()
