"""`kvferry.Store` and `kvferry.Master`."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvferry
from peers import KIB, MIB, eventually, noise


def test_first_try_needs_no_server():
    with kvferry.Store(segment="4MB") as store, kvferry.Store(store.master) as other:
        layers = [noise(KIB), noise(2 * KIB, 1)]
        store.put("block", layers)
        out = np.zeros(4 * KIB, np.uint8)
        assert other.get_many_into(["block", "no"], [out, bytearray(1)]) == [3 * KIB, None]
        assert np.array_equal(out[: 3 * KIB], np.concatenate(layers))
        other.put("block", b"ignored")
        assert len(other.get("block")) == 3 * KIB
        other.put("block", b"new", replace=True, prefer=store.name)
        assert store.get_many(["block", b"no"]) == [b"new", None]
        assert (store.remove("block"), store.remove("block")) == (True, False)


def test_miss_is_told_from_an_outage():
    with kvferry.Master() as master, kvferry.Store(master.address, segment=MIB) as store:
        assert (store.get("k"), store.exists("k")) == (None, False)
        master.close()
        for call in store.get, store.exists, store.remove:
            with pytest.raises(kvferry.UnreachableError, match=master.address):
                call("k")
    with pytest.raises(kvferry.ClosedError):
        store.get("k")


def test_each_refusal_has_its_exception():
    with kvferry.Master(lease=0.5) as master, kvferry.Store(master.address, segment=MIB) as store:
        half = bytes(MIB // 2)
        assert store.put_many(list("abc"), [half] * 3, pin="hard") == [True, True, False]
        with pytest.raises(kvferry.NoSpaceError, match="pinned"):
            store.put("c", half)
        with pytest.raises(ValueError, match="exceeds the buffer's 1"):
            store.get_into("a", bytearray(1))
        with pytest.raises(ValueError, match="read-only"):
            store.get_into("a", half)
        with pytest.raises(ValueError, match="firm"):
            store.put("c", b"x", pin="firm")
        with pytest.raises(TypeError):
            store.put("c", b"x", prefer=range(1 << 44))
        assert store.exists("a")
        with pytest.raises(kvferry.LeasedError):
            store.remove("a")
        assert store.clear() == 1 and eventually(store.clear) == 1


def test_store_leaves_nothing_behind():
    def usage():
        return [len(os.listdir(f"/proc/self/{folder}")) for folder in ("task", "fd")]

    before = usage()
    kvferry.Store(segment=MIB).put("k", b"x")
    with pytest.raises(ValueError, match="below 1 MiB"):
        kvferry.Store(segment=1000)
    eventually(lambda: np.all(np.array(usage()) <= before))


def test_example_runs():
    example = Path(__file__).parents[1] / "examples" / "share_cache.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert output == f"bytes found: {[2 * MIB, 2 * MIB, None]}\n"


def test_put_tells_whether_it_stored_the_value():
    with kvferry.Store(segment="4MB") as store:
        assert [store.put("a", b"1"), store.put("a", b"2"), store.put("a", b"3", replace=True)] == [
            True,
            False,
            True,
        ]
        results = store.put_many(["a", "b", "b", "c"], [b"4", b"5", b"6", bytes(8 * MIB)])
        assert (results, results.stored) == ([True, True, True, False], [False, True, False, False])
        assert store.get_many(["a", "b"]) == [b"3", b"5"]


def test_calls_can_be_awaited(master):
    async def main():
        assert await store.put_async("a", b"value") and await store.exists_async("a")
        assert await asyncio.gather(store.get_async("a"), store.get_async("no")) == [b"value", None]
        master.freeze()
        into = bytearray(5)
        call = asyncio.create_task(store.get_into_async("a", into))
        await asyncio.sleep(0.05)
        call.cancel()
        # The loop goes on, and the call keeps its buffer until it has really ended.
        await asyncio.sleep(0.05)
        assert not call.done()
        master.thaw()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert into == b"value"

    with kvferry.Store(master.address, segment=MIB) as store:
        asyncio.run(main())
