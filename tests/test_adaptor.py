"""`mooncake_sglang_adaptor`."""

import numpy as np
import pytest

import mooncake_sglang_adaptor as adaptor
from peers import HOST, KIB, MIB, address, noise
from services import Etcd, free_port


def start(name=HOST, metadata="P2PHANDSHAKE"):
    engine = adaptor.TransferEngine()
    assert engine.initialize(name, metadata, "tcp", "") == 0
    return engine


def test_transfer_sync_reads(any_peer):
    engine, local = start(), np.zeros(MIB, np.uint8)
    any_peer.memory[:MIB] = data = noise(MIB)
    assert engine.transferSync(any_peer.name, address(local), any_peer.base, MIB) == 0
    assert np.array_equal(local, data) and np.array_equal(any_peer.memory[:MIB], data)
    assert engine.transferSync(any_peer.name, address(local), 8, 8) == -1


def test_sglangs_calls_move_bytes_through_etcd(start_service, start_peer):
    etcd, engine, local = start_service(Etcd), adaptor.TransferEngine(), noise(KIB)
    peer = start_peer(host="decode", metadata=etcd.url)
    assert engine.initializeExt("host_1f3a", f"{HOST}:{etcd.port}", "rdma", "a,b", "etcd") == 0
    assert engine.expRegisterMemory(address(local), KIB) == 0
    assert engine.expRegisterMemory(address(local), KIB) == -7

    arguments = "decode", address(local), peer.base, KIB
    assert engine.transferSyncExt(*arguments, engine.TransferOpcode.WRITE) == 0
    assert np.array_equal(peer.memory[:KIB], noise(KIB))
    peer.memory[:KIB] = 255
    assert engine.transferSyncExt(*arguments, adaptor.READ) == 0
    assert (local == 255).all()
    with pytest.raises(TypeError):
        engine.transferSyncExt(*arguments, 1)

    assert engine.expUnregisterMemory(address(local)) == 0
    assert peer.call("transfer_sync_read", "host_1f3a", peer.base, address(local), KIB) == -1


def test_first_buffer_is_the_earliest_allocation(peer):
    name = f"{HOST}:{free_port()}"
    engine = start(name)
    buffer = engine.allocateManagedBuffer(5)
    assert engine.getFirstBufferAddress(name) == buffer
    assert peer.call("get_first_buffer_address", name) == buffer
    assert engine.writeBytesToBuffer(buffer, b"hello", 5) == 0
    assert peer.call("transfer_sync_read", name, peer.base, buffer, 5) == 0
    assert bytes(peer.memory[:5]) == engine.readBytesFromBuffer(buffer, 5) == b"hello"
    assert engine.getFirstBufferAddress(f"{HOST}:{free_port()}") == 0


def test_name_without_a_port_takes_the_default_one():
    first, second = start("127.0.0.77"), start("127.0.0.77")
    assert first.allocateManagedBuffer(1) == second.getFirstBufferAddress("127.0.0.77:12001")


@pytest.mark.parametrize("nbytes", [128 * MIB + 1, 256 * MIB])
def test_largest_size_class_is_as_large_as_asked(nbytes):
    engine = start()
    starts = sorted(engine.allocateManagedBuffer(nbytes) for _ in range(3))
    assert starts[0] and min(np.diff(starts)) >= nbytes
    assert [engine.freeManagedBuffer(each, nbytes) for each in starts] == [0, 0, 0]


def test_other_protocols_are_refused():
    assert adaptor.TransferEngine().initialize(HOST, "P2PHANDSHAKE", "ascend", "") == -1
