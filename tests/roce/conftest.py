"""These tests run in scripts/roce-vm. A process is slow to start there, so they share peers."""

import os

import numpy as np
import pytest
from links import OURS, THEIRS, nics, set_links

from peers import HOST, MIB, Peer

# Two engines of one host would otherwise leave their NICs alone.
os.environ["KVFERRY_SAME_HOST"] = "0"


@pytest.fixture(autouse=True)
def _links():
    assert os.environ.get("ROCE_VM"), "run these tests with scripts/roce-vm"
    yield
    set_links("up", *OURS, *THEIRS)


@pytest.fixture(scope="session")
def peer():
    peer = Peer(nbytes=16 * MIB, transport=("rdma", nics(THEIRS)))
    yield peer
    peer.kill()


@pytest.fixture
def memory():
    return np.zeros(16 * MIB, np.uint8)


@pytest.fixture
def start_rdma(start_engine, memory):
    def start(name=HOST, links=OURS, **options):
        engine = start_engine(name, protocol="rdma", devices=nics(links), **options)
        engine.register(memory)
        return engine

    return start


@pytest.fixture
def engine(start_rdma):
    return start_rdma()
