"""Each tenant has keys of its own."""

import json

import kvferry
import pools
from mooncake.store import MooncakeDistributedStore
from peers import MIB, eventually
from store_calls import config

NAMES = "default", "a", 'b"é'


def test_calls_pages_and_metrics_keep_tenants_apart(master, start_store):
    start_store(master, 16 * MIB)
    stores = {name: MooncakeDistributedStore() for name in NAMES}
    for name, store in stores.items():
        assert store.setup(*pools.setup_arguments(master), tenant_id=f" {name} ") == 0
        assert store.batch_is_exist(["k"]) == store.batch_probe_key(["k"]) == [0]
        assert store.put("k", name.encode(), config(group_ids=["g"])) == 0
        assert store.put(f"of {name}", b"x") == 0
    assert [store.get("k").decode() for store in stores.values()] == [*NAMES]
    assert sorted(master.text("/get_all_keys").splitlines()) == ["k", "of default"]
    assert sorted(master.text("/get_all_keys?tenant_id=a").splitlines()) == ["k", "of a"]
    assert json.loads(master.text("/query_key?key=k&tenant_id=a"))["data"][0]["size_"] == 1
    assert master.metrics()['mooncake_tenant_quota_charged_bytes{tenant_id="b\\"é"}'] == 5
    # These bytes are how the master names the key "k" of the tenant "a".
    assert stores["default"].get(b"\xffa\xffk") == b""
    assert stores["a"].remove_by_regex("^k$") == 1 and stores["default"].remove_all() == 2
    assert [store.batch_probe_key(["k", f"of {name}"]) for name, store in stores.items()] == [
        [0, 0],
        [0, 1],
        [1, 1],
    ]
    for store in stores.values():
        store.close()


def test_tenants_stay_apart_on_disk_through_a_restart(master, tmp_path, join):
    def start_holder():
        return kvferry.Store(master.address, segment="1MB", disk=tmp_path, disk_size="16MB")

    with start_holder():
        for name in NAMES:
            assert join(master, tenant=name).put("k", name.encode())
    assert not join(master, tenant="a").remove("k")
    master.kill()
    master.start()
    with start_holder():
        stores = [join(master, tenant=name) for name in NAMES]
        eventually(lambda: stores[0].exists("k"))
        assert [store.get("k") for store in stores] == [b"default", None, NAMES[2].encode()]


def test_dummy_client_has_its_nodes_tenant(master, start_service, join):
    node, store = start_service(pools.Node, master, "--tenant_id=a"), MooncakeDistributedStore()
    assert store.setup_dummy(0, MIB, node.address) == store.put("k", b"x") == 0
    assert store.alloc_from_mem_pool(MIB) > 0
    assert [join(master, tenant=name).exists("k") for name in ("default", "a")] == [False, True]
    store.close()
