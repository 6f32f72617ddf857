"""`kvferry doctor` on a machine that has NICs."""

import re
import subprocess
from pathlib import Path

from links import OURS, THEIRS, nics, set_links, switch_changed

from doctor import examine


def test_nics_and_the_path_are_shown(peer):
    report = examine("--devices", f"{nics(OURS)},mlx5_9", "--peer", peer.name)
    assert re.search(r"ok rdma: rxe0: GID \d+ is ::ffff:\S+, MTU \d+", report)
    assert "warning rdma: mlx5_9: there is no such device" in report
    assert "is reached by rdma" in report
    assert all(f'ok peer: rxe{link} reads from "rxe2", "rxe3"' in report for link in OURS)


def test_rail_that_fails_is_named_with_its_likely_cause(peer):
    set_links("down", THEIRS[1])
    report = examine("--devices", "rxe0", "--peer", peer.name)
    assert re.search(
        'failure peer: the rail from rxe0 to "rxe3" fails: .*check the peer.s link', report
    )
    set_links("up", THEIRS[1])
    with switch_changed("ip link set {} mtu 1500", "ip link set {} mtu 9000"):
        report = examine("--devices", "rxe0", "--peer", peer.name)
    assert re.search('failure peer: the rail from rxe0 to "rxe2" fails: .*MC_MTU', report)


def test_pod_takes_its_own_gid_although_interface_numbers_collide():
    number = Path("/sys/class/net/roce0/ifindex").read_text().strip()
    for command in [
        "ip netns add pod",
        f"ip -n pod link add eth0 index {number} type bridge",
        "ip link add net1 link roce0 netns pod type macvlan",
        "ip -n pod address add 192.0.2.101/24 dev net1",
        "ip -n pod link set net1 up",
        "ip -n pod link set lo up",
    ]:
        subprocess.run(command.split(), check=True)
    try:
        report = examine("--devices", "rxe0", launcher=("ip", "netns", "exec", "pod"))
        assert re.search(r"ok rdma: rxe0: GID \d+ is ::ffff:192.0.2.101, ", report)
    finally:
        subprocess.run(["ip", "-n", "pod", "link", "delete", "net1"], check=True)
        subprocess.run(["ip", "netns", "delete", "pod"], check=True)
