"""Which pages a segment takes, in a VM that has two NUMA nodes and a HugeTLB pool of its own."""

import json
import re
from pathlib import Path

import pytest

import kvferry
from peers import HOST, MIB, noise
from wire import descriptor_of

POOL = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")


def free_page_count():
    return int((POOL / "free_hugepages").read_text())


@pytest.fixture
def huge_pages(monkeypatch):
    monkeypatch.setenv("MC_STORE_USE_HUGEPAGE", "1")
    (POOL / "nr_hugepages").write_text("10")
    yield
    (POOL / "nr_hugepages").write_text("0")


@pytest.mark.usefixtures("huge_pages")
@pytest.mark.parametrize("same_host", ["0", "1"])
def test_segment_takes_reserved_huge_pages_if_there_are_enough(same_host, monkeypatch, capfd):
    monkeypatch.setenv("KVFERRY_SAME_HOST", same_host)
    value = noise(3 * MIB).tobytes()
    for segment, free_count in (16 * MIB, 2), (32 * MIB, 10):
        with kvferry.Engine(HOST) as engine, kvferry.Store(segment=segment) as holder:
            with kvferry.Store(holder.master, engine=engine) as client:
                assert client.put("key", value) and client.get("key") == value
            [path] = {row.path for row in engine.traffic()}
            assert path == ("shared-memory" if same_host == "1" else "tcp")
            assert free_page_count() == free_count
        assert ("cannot have 16 HugeTLB pages" in capfd.readouterr().err) == (free_count == 10)
    assert free_page_count() == 10


def test_segment_is_bound_and_listed_by_the_nodes_of_the_nics(start_engine, monkeypatch, tmp_path):
    matrix = {"cpu:0": [["rxe0"], ["rxe1"]], "cpu:1": [["rxe1"], ["rxe0"]]}
    (tmp_path / "matrix.json").write_text(json.dumps(matrix))
    monkeypatch.setenv("MC_CUSTOM_TOPO_JSON", str(tmp_path / "matrix.json"))
    engine = start_engine(HOST, protocol="rdma")
    with kvferry.Store(segment=32 * MIB, engine=engine):
        listed = descriptor_of(int(engine.name.rpartition(":")[2]))["buffers"]
        assert [(it["name"], it["length"]) for it in listed] == [
            ("cpu:0", 2 * MIB),
            ("cpu:1", 2 * MIB),
        ] * 8
        maps = Path("/proc/self/numa_maps").read_text()
        for at, stripe in enumerate(listed):
            assert re.search(rf"^{stripe['addr']:x} prefer:{at % 2} .* N{at % 2}=512 ", maps, re.M)
