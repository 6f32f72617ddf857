"""Puts an initiator and its servers into two network namespaces, with a limited link between."""

import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import hosts


@contextmanager
def behind_link(rate: str) -> Iterator[None]:
    """The processes that start meanwhile are on the initiator's side. This needs root."""
    network = hosts.Network()
    try:
        initiator, server = network.add_host(), network.add_host()
        # The burst must hold the 64 KiB packets that the kernel passes between namespaces.
        server.limit(rate, queue="5ms", burst="256kb")
        os.environ["BENCHMARK_HOST"] = initiator.address
        os.environ["BENCHMARK_SERVER_HOST"] = server.address
        os.environ["BENCHMARK_SERVER_NAMESPACE"] = server.name
        os.environ["KVFERRY_TOKEN"] = secrets.token_hex()
        with initiator.entered():
            yield
    finally:
        network.delete()


@contextmanager
def on_server_side() -> Iterator[None]:
    """The processes that start meanwhile are on the other side of the link, if there is one."""
    if name := os.environ.get("BENCHMARK_SERVER_NAMESPACE"):
        os.environ["BENCHMARK_HOST"] = os.environ["BENCHMARK_SERVER_HOST"]
        with hosts.entered(name):
            yield
    else:
        yield
