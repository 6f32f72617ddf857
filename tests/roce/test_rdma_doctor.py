"""`kvferry doctor` on a machine that has NICs."""

import re

from links import OURS, nics

from doctor import examine


def test_nics_and_the_path_are_shown(peer):
    report = examine("--devices", f"{nics(OURS)},mlx5_9", "--peer", peer.name)
    assert re.search(r"ok rdma: rxe0: GID \d+ is ::ffff:\S+, MTU \d+", report)
    assert "warning rdma: mlx5_9: there is no such device" in report
    assert "is reached by rdma" in report
