"""Real masters and nodes, and stores in second processes."""

import sys
from pathlib import Path

import numpy as np

from peers import HOST, MIB, address, eventually
from services import Etcd, Http, Service, free_port, is_listening
from store_calls import config

PROGRAMS = Path(sys.executable).parent


class Master(Http):
    """`port` is that of its HTTP endpoints."""

    def __init__(self, folder, *flags, program=PROGRAMS / "mooncake_master"):
        super().__init__(folder)
        self.flags, self.program, self.rpc_port = flags, program, free_port()
        self.address = f"{HOST}:{self.rpc_port}"

    def command(self):
        return [
            *(self.program, f"--rpc_address={HOST}", f"--rpc_port={self.rpc_port}"),
            *(f"--metrics_host={HOST}", f"--metrics_port={self.port}"),
        ]

    def start(self):
        super().start()
        eventually(lambda: is_listening(self.rpc_port))

    def text(self, target):
        status, body = self.ask("GET", target)
        assert status == 200
        return body.decode()

    def metrics(self):
        lines = (line for line in self.text("/metrics").splitlines() if not line.startswith("#"))
        return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines)}

    def leads(self):
        return self.text("/role") == "leader"

    def segments(self):
        return self.text("/get_all_segments").splitlines()


class Elected:
    """Masters that etcd elects. It stands for a master in `join`."""

    def __init__(self, start_service, count=2):
        self.etcd = start_service(Etcd)
        self.address = self.etcd.url
        flags = "--enable_ha", f"--etcd_endpoints={HOST}:{self.etcd.port}"
        self.masters = [start_service(Master, *flags) for _ in range(count)]

    def leader(self):
        def leaders():
            name = self.etcd.get("mooncake-store/mooncake_cluster/master_view").decode()
            return [it for it in self.masters if it.address == name and it.leads()]

        return eventually(leaders, pause=0.1)[0]

    def segments(self):
        return self.leader().segments()


class Node(Service):
    def __init__(self, folder, master, *flags):
        super().__init__(folder, *flags)
        self.master, self.address = master, f"{HOST}:{self.port}"

    def command(self):
        return [
            *(PROGRAMS / "mooncake_client", "--host", HOST, "--port", self.port),
            *("--master_server_address", self.master.address, "--global_segment_size=16 MB"),
            "--metadata_server=P2PHANDSHAKE",
        ]

    def start(self):
        super().start()
        eventually(lambda: self.address in self.master.segments())


def setup_arguments(master, segment=0, name=HOST, transport=("tcp", "")):
    return name, "P2PHANDSHAKE", segment, 16 * MIB, *transport, master.address


def join(peer, *arguments, **options):
    """Gives `peer` a `store`, and returns the name of its segment."""
    return peer.run(f"""
        from mooncake.store import *
        store = MooncakeDistributedStore()
        assert store.setup(*{setup_arguments(*arguments, **options)}) == 0
        result = store.get_hostname()
    """)


def put(store, key, array, **settings):
    return store.put_from(key, address(array), array.nbytes, config(**settings))


def holds(store, key, array):
    back = np.zeros_like(array)
    return store.get_into(key, address(back), back.nbytes) == back.nbytes and (back == array).all()
