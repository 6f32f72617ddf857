"""A few rounds of the soak, and that each of its checks can fail."""

import importlib
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import kvferry

SOAK = Path(__file__).parents[1] / "verification/soak"


@pytest.fixture
def soak(monkeypatch):
    monkeypatch.syspath_prepend(SOAK)
    return importlib.import_module("soak")


def test_short_soak_passes():
    flags = "--minutes=0.2", "--fault-seconds=3", "--seed=1"
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    done = subprocess.run(
        [sys.executable, SOAK / "soak.py", *flags], env=env, stdout=subprocess.PIPE
    )
    assert done.returncode == 0 and done.stdout.endswith(b"PASSED\n"), done.stdout


def test_client_notices_foreign_bytes_an_old_value_and_a_loss(soak):
    workload = importlib.import_module("workload")
    with kvferry.Store(segment="16MB") as store:
        keys, key = workload.Keys(store, "a", "b", 0), "a/pinned/0"
        keys.replace(key)
        keys.replace(key)
        for value in workload.value_of(key, 2)[:-1], workload.value_of(key, 1):
            store.put(key, value, replace=True)
            with pytest.raises(workload.WrongValue):
                keys.read([key])
        store.remove(key)
        keys.audit()
        assert keys.counts["pinned gone"] == 1


def test_loss_that_is_not_counted_fails(soak):
    def status(evicted, died):
        losses = {"died": died, "left": 0, "silent": 0, "unverified": 0}
        disks = {"damaged_replicas": 0}
        return {"epoch": 1, "evicted_objects": evicted, "lost_objects": losses, "disks": disks}

    counts = Counter({"pinned gone": 1, "plain gone": 5, "values checked": 9})
    soak.check_round(counts, status(0, 0), status(5, 1), True)
    for after in status(4, 1), status(6, 0):
        with pytest.raises(SystemExit, match="not counted"):
            soak.check_round(counts, status(0, 0), after, True)


def test_growth_fails(soak):
    soak.check_growth({("node", "fds"): [20, 22] * 10})
    with pytest.raises(SystemExit, match="the fds of node"):
        soak.check_growth({("node", "fds"): list(range(20, 40))})
