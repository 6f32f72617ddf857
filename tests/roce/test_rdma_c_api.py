"""The C API, whose engine gets RDMA after it has started."""

import json

from links import OURS, carried, nics

from c_programs import COUNT, LEN, assert_got_the_blocks, prefix, run


def test_installed_transport_follows_its_matrix(peer):
    peer.memory[:], nic = 0, nics(OURS[1:])
    matrix = json.dumps({"cpu:0": [[nic], []]})
    with carried(COUNT * LEN, OURS[1:]):
        done = run(prefix() / "engine", "moves", peer.name, peer.base, MATRIX=matrix)
    assert done.stdout == f'1 {nic} {{"nics":["{nic}"]}}\n'
    assert_got_the_blocks(peer)
