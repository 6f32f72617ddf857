"""The VM's kernel has version 2 of cgroups, whichever the machine's has."""

import subprocess

from cgroups import ROOT
from peers import MIB


def test_buffer_beyond_the_limit_is_refused(start_limited_peer, capfd):
    subprocess.run(["mount", "-t", "cgroup2", "none", ROOT], check=True)
    _, peer = start_limited_peer(100 * MIB)
    assert peer.call("allocate_managed_buffer", 100 * MIB) == 0
    assert "memory limit of 100 MiB" in capfd.readouterr().err
    assert peer.call("allocate_managed_buffer", 16 * MIB) != 0
