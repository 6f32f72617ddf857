"""The `kvferry` package."""

import array
import asyncio
import ctypes
import gc
import json
import subprocess
import sys
import weakref
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

import kvferry
from peers import HOST, KIB, MIB, eventually, noise

BUFFERS = [
    lambda: np.zeros((2, 4), np.float16),
    lambda: np.zeros(2, "datetime64[s]"),
    lambda: bytearray(16),
    lambda: memoryview(bytearray(20))[4:],
    lambda: array.array("I", [0] * 4),
]


@pytest.mark.parametrize("make", BUFFERS)
def test_any_contiguous_buffer_will_do(engine, peer, make):
    buffer, text = make(), b"sixteen bytes ok"
    engine.write(peer.name, text, peer.base)
    engine.read(peer.name, buffer, peer.base)
    engine.write(peer.name, buffer, peer.base + 16)
    assert peer.memory[:33].tobytes() == text + text + b"\0"
    assert astuple(engine.stats()) == (16, 32, 0, 0)


class Record(ctypes.Structure):
    _fields_ = ("count", ctypes.c_int), ("name", ctypes.c_char_p)


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (np.zeros(8)[::2], "contiguous"),
        (np.zeros((2, 4)).T, "contiguous"),
        (memoryview(bytearray(8))[::-1], "contiguous"),
        (b"constant", "read-only"),
        (np.frombuffer(b"constant"), "read-only"),
        (np.int64(0), "read-only"),
        (np.array([None]), "Python objects"),
        (memoryview(np.array([None])), "Python objects"),
        ((ctypes.py_object * 2)(), "Python objects"),
        (memoryview((ctypes.py_object * 2)()).cast("B"), "Python objects"),
        (np.frombuffer((ctypes.py_object * 2)(), np.uint8), "Python objects"),
        ((Record * 2 * 2)(), "pointers"),
        ((ctypes.CFUNCTYPE(None) * 2)(), "pointers"),
    ],
)
def test_unfit_buffer_is_refused(engine, buffer, cause):
    with pytest.raises(ValueError, match=cause):
        engine.register(buffer)
    with pytest.raises(ValueError, match=cause):
        engine.read(engine.name, buffer, 4096)


def test_blocks_stay_inside_their_buffer(engine, peer):
    engine.write(peer.name, b"abcd", peer.base, np.array([(2, 0, 2), (0, 2, 2)]))
    assert peer.memory[:4].tobytes() == b"cdab"
    for block in (3, 0, 2), ((1 << 64) - 1, 0, 2):
        with pytest.raises(ValueError, match="block 1"):
            engine.write(peer.name, b"abcd", peer.base, [(0, 0, 1), block])


def test_region_keeps_its_buffer_until_it_is_unregistered(engine, peer):
    buffer = np.zeros(MIB, np.uint8)
    alive = weakref.ref(buffer)
    with engine.register(buffer) as region:
        with pytest.raises(kvferry.OverlapError):
            engine.register(buffer[1:])
        one = engine.name, peer.base, region.address, region.nbytes
        assert peer.call("transfer_sync_write", *one) == 0
    assert peer.call("transfer_sync_write", *one) == -1
    engine.register(buffer)
    region.unregister()
    del buffer, region
    gc.collect()
    assert peer.call("transfer_sync_read", *one) == 0
    assert engine.stats().bytes_written_by_peers == MIB
    assert alive() is not None
    engine.close()
    assert alive() is None


def test_allocated_memory_is_reachable_and_outlives_its_engine(peer):
    peer.memory[:8] = noise(8)
    with kvferry.Engine(HOST) as engine:
        cache = np.frombuffer(engine.allocate(8 * KIB), np.uint8)
        start = kvferry.address_of(cache)
        assert peer.call("transfer_sync_write", engine.name, peer.base, start, 8) == 0
        spare = kvferry.address_of(engine.allocate(8 * KIB))
        assert kvferry.address_of(engine.allocate(8 * KIB)) == spare != start
    del engine
    gc.collect()
    assert np.array_equal(cache[:8], noise(8))


def test_dropped_transfer_goes_on_and_keeps_its_buffer(engine, peer):
    peer.freeze()
    engine.start_write(peer.name, noise(32 * MIB), peer.base)
    gc.collect()
    peer.thaw()
    eventually(lambda: engine.stats().bytes_written == 32 * MIB)
    assert np.array_equal(peer.memory[: 32 * MIB], noise(32 * MIB))


def test_scalars_and_a_dropped_engine_live_as_long_as_their_transfers(peer):
    engine, values = kvferry.Engine(HOST), np.arange(100, 110)
    peer.freeze()
    transfers = [engine.start_write(peer.name, values[at], peer.base + 8 * at) for at in range(10)]
    del engine
    peer.thaw()
    for transfer in transfers:
        transfer.wait()
    assert np.array_equal(peer.memory[:80].view(np.int64), values)


def test_buffer_is_let_go_once_the_engine_is_done_with_it(engine, peer):
    buffer = bytearray(8)
    with engine.register(buffer) as region, pytest.raises(BufferError):
        buffer.append(0)
    transfer = engine.start_read(peer.name, buffer, peer.base)
    eventually(transfer.done)
    buffer.append(0)
    engine.start_read(peer.name, buffer, peer.base)
    engine.close()
    buffer.append(0)
    assert (len(buffer), region.nbytes) == (10, 8)


def test_transfers_can_be_awaited_together(engine, peer):
    data = noise(2000 * KIB).reshape(-1, KIB)

    async def main():
        await asyncio.gather(
            *(
                engine.start_write(peer.name, row, peer.base + at * KIB)
                for at, row in enumerate(data)
            )
        )
        with pytest.raises(kvferry.RefusedError):
            await engine.start_read(peer.name, bytearray(8), 8)

    asyncio.run(main())
    assert np.array_equal(peer.memory[: data.size], data.ravel())


@pytest.mark.parametrize("seconds", [0, 0.1])
def test_cancelled_task_cancels_its_transfer(engine, peer, seconds):
    peer.freeze()
    transfer = engine.start_read(peer.name, bytearray(8), peer.base)

    async def main():
        await asyncio.wait_for(transfer, seconds)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(main())
    assert transfer.done()
    with pytest.raises(kvferry.CancelledError):
        transfer.wait()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"timeout": 0}, "above zero"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("nan")}, "timeout"),
        ({"protocol": "tpc"}, "tpc"),
    ],
)
def test_bad_option_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        kvferry.Engine(HOST, **options)


def test_taken_port_is_named(engine):
    with pytest.raises(kvferry.ExhaustedError, match=f"{engine.name} is not free"):
        kvferry.Engine(engine.name)


def test_wheel_installs_the_program(tmp_path):
    (tmp_path / "kvferry.py").write_text("raise SystemExit('the wrong kvferry')")
    command = [Path(sys.executable).with_name("kvferry"), "bench", "--json", "--seconds", "0"]
    done = subprocess.run(command, capture_output=True, check=True, cwd=tmp_path)
    assert len(json.loads(done.stdout)["rows"]) == 18


def test_example_runs():
    example = Path(__file__).parents[1] / "examples" / "hand_over.py"
    output = subprocess.check_output([sys.executable, example], text=True)
    assert output == "filled pages: [ 3 17 40]\n"
