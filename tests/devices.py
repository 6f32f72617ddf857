"""Second processes with device memory, which is simulated unless scripts/device-check runs us."""

import os
import subprocess
from pathlib import Path

import numpy as np

from peers import MIB, Peer, noise

HARDWARE = os.environ.get("DEVICE_CHECK")
DEVICE_COUNT = int(os.environ.get("DEVICE_COUNT", 2))
VENDORS = [HARDWARE] if HARDWARE else ["npu", "cuda"]
SOURCES = Path(__file__).with_name("simulator")
FRONT_ENDS = {"npu": ("acl.c", "libascendcl.so"), "cuda": ("cuda.c", "libcuda.so.1")}
TCP_ONLY = {"KVFERRY_SAME_HOST": "0"}


def prepared(peer, is_write, *lists):
    """Code for a transfer of these local addresses, remote addresses and lengths."""
    blocks = f"kvferry._native.Blocks(*{lists})"
    return f"kvferry._native.Prepared({peer.name!r}, {is_write}, {blocks})"


class Simulator:
    def __init__(self, folder):
        self.folder = Path(folder)

    def build(self, vendor, missing=(), gpu_direct=False):
        """The path of a library that lacks the functions in `missing`, alone in its folder."""
        source, name = FRONT_ENDS[vendor]
        library = self.folder / "-".join([vendor, *missing[:2], "nic" * gpu_direct]) / name
        if not library.exists():
            files = [source, "device.c", "streams.c", *["gpu_direct.c"] * gpu_direct]
            compile_library(library, files, missing)
        return library

    def build_hixl(self, missing=()):
        """A folder with HIXL, which lacks the functions in `missing`. It needs ACL's folder too."""
        library = self.folder / "-".join(["hixl", *missing]) / "libcann_hixl.so"
        if not library.exists():
            compile_library(library, ["hixl.c", self.build("npu")], missing)
        return library.parent


def compile_library(library, files, missing):
    library.parent.mkdir(parents=True)
    hidden = library.with_name("hidden")
    hidden.write_text(f"{{ local: {'; '.join([*missing, 'none'])}; }};")
    link = f"-Wl,-Bsymbolic,-soname,{library.name},--version-script,{hidden}"
    command = "cc", "-Wall", "-Werror", "-shared", "-fPIC", link, "-o", library, *files
    subprocess.run(command, cwd=SOURCES, check=True)


class DevicePeer(Peer):
    """It has `nbytes` of host memory at `base`, and as much on its device at `device`.

    With a `hixl_host`, it has HIXL, and is on the simulated host of that number.
    """

    def __init__(
        self,
        simulator,
        violations,
        vendor,
        settings="",
        *,
        missing=(),
        index=0,
        nbytes=16 * MIB,
        nics="",
        env=None,
        hixl_host=None,
        hixl_missing=(),
        **options,
    ):
        env, index = dict(env or {}), index % DEVICE_COUNT
        if not HARDWARE:
            library = simulator.build(vendor, missing, gpu_direct=bool(nics))
            env |= {"LD_LIBRARY_PATH": str(library.parent), "LD_PRELOAD": str(library) * bool(nics)}
            env |= {"SIM_SETTINGS": settings, "SIM_VIOLATIONS": str(violations)}
        if hixl_host is None:
            # A real CANN may have it.
            env = {"KVFERRY_HIXL": "0"} | env if HARDWARE else env
        elif not HARDWARE:
            env["LD_LIBRARY_PATH"] += f":{simulator.build_hixl(hixl_missing)}"
            # All simulated hosts have one address, by which IPC would take them for one.
            env = TCP_ONLY | env if hixl_host else env
            options["launcher"] = SOURCES / "on-host", str(hixl_host)
        transport = "ascend" if vendor == "npu" else "rdma" if nics else "tcp", nics
        # Through the second half, the test sees the device's memory.
        super().__init__(nbytes=2 * nbytes, env=env, **{"transport": transport} | options)
        self.memory, self._bounce = np.split(self.memory, 2)
        self.nbytes = nbytes
        self.device = self.run(f"""
            import cards, kvferry
            card = cards.{"Npu" if vendor == "npu" else "Gpu"}({index})
            native = engine._engine
            result = card.allocate({nbytes})
            assert engine.register_memory(result, {nbytes}, "{vendor}:{index}") == 0
        """)

    def start_of(self, place):
        return self.device if place == "device" else self.base

    def _copy(self, start, nbytes, is_to_device, index):
        ends = [start, self.base + self.nbytes][:: 1 if is_to_device else -1]
        self.run(f"with card.on({index}): card.copy(*{ends}, {nbytes}, {is_to_device})")

    def put(self, start, data, index=None):
        if start == self.base:
            self.memory[: len(data)] = data
        else:
            self._bounce[: len(data)] = data
            self._copy(start, len(data), True, index)

    def get(self, start, nbytes, index=None):
        if start == self.base:
            return self.memory[:nbytes].copy()
        self._copy(start, nbytes, False, index)
        return self._bounce[:nbytes].copy()

    def start_move(self, peer, is_write, blocks):
        lists = [list(map(int, each)) for each in zip(*blocks, strict=True)]
        move = f"native.run({prepared(peer, is_write, *lists)})"
        self.start(f"result = cards.attempt(lambda: {move})")

    def move(self, *arguments):
        """The path that the blocks took, or the error as text."""
        self.start_move(*arguments)
        return self.result()

    def set(self, settings):
        self.run(f"card.set({settings!r})")

    def counts(self):
        return self.eval("card.counts()")

    def finish(self):
        """Has it close its engine, free its memory and exit. Returns its status."""
        try:
            self.thaw()
            self.run("native.close(); card.close()")
            self.process.stdin.close()
            return self.process.wait(20)
        finally:
            self.kill()


def check_blocks(ends, starts, is_write, size, count, gap=0):
    """Moves blocks that lie in opposite orders at the two ends, and returns their path."""
    nbytes, offsets = count * (size + gap), np.arange(count) * (size + gap)
    contents = [noise(nbytes, seed) for seed in (size, size + 1)]
    for end, start, data in zip(ends, starts, contents, strict=True):
        end.put(start, data)
    blocks = zip(starts[0] + offsets, starts[1] + offsets[::-1], [size] * count, strict=True)
    path = ends[0].move(ends[1], is_write, blocks)
    assert "Error" not in path, path
    source, destination = (it.reshape(count, -1) for it in contents[:: 1 if is_write else -1])
    destination[:, :size] = source[::-1, :size]
    for end, start, data in zip(ends, starts, contents, strict=True):
        assert np.array_equal(end.get(start, nbytes), data)
    return path


def check_both_ways(ends, starts=None, size=32 << 10, count=100, gap=64):
    """Returns the one path that a write and a read took."""
    starts = starts or [end.device for end in ends]
    [path] = {check_blocks(ends, starts, is_write, size, count, gap) for is_write in (True, False)}
    return path


def check_conformance(ends, places, long_len=9_000_001):
    """The cases of `kvferry::conformance`. Returns the path of aligned blocks."""
    initiator, target = ends
    starts = [end.start_of(place) for end, place in zip(ends, places, strict=True)]
    for size, count in (1, 1), (long_len, 1), (1152, long_len // 3600):
        for is_write in True, False:
            check_blocks(ends, starts, is_write, size, count, gap=1)
    path = check_both_ways(ends, starts, 1152, long_len // 3600)

    # A region in the middle of the device's memory.
    assert target.call("unregister_memory", target.device) == 0
    inner = target.device + 4096
    assert target.call("register_memory", inner, 64) == 0
    target.put(target.device, np.full(8192, 7))
    initiator.put(starts[0], np.full(8, 1))

    def assert_refused(*addresses):
        for remote, is_write in [(at, is_write) for at in addresses for is_write in (True, False)]:
            assert "RefusedError" in initiator.move(target, is_write, [(starts[0], remote, 8)])

    assert_refused(inner - 1, inner + 57, inner + 64, 0, 2**64 - 9)
    assert "Error" not in initiator.move(target, False, [(starts[0] + 64, inner, 64)])
    assert target.call("unregister_memory", inner) == 0
    assert_refused(inner)
    assert (target.get(target.device, 8192) == 7).all() and (initiator.get(starts[0], 8) == 1).all()
    assert target.call("register_memory", target.device, target.nbytes) == 0

    # A cancelled read leaves its destination alone from then on.
    blocks = [[starts[0]] * 4, [starts[1]] * 4, [long_len] * 4]
    initiator.run(f"""
        transfer = native.spawn({prepared(target, False, *blocks)}, None)
        __import__("time").sleep(0.002)
        transfer.cancel()
    """)
    initiator.put(starts[0], np.zeros(long_len))
    assert "Error" not in initiator.move(
        target, False, [(starts[0] + long_len, starts[1], long_len // 2)]
    )
    assert not initiator.get(starts[0], long_len).any()
    return path


if __name__ == "__main__":
    for vendor in VENDORS:
        Simulator(os.environ["SIMULATORS"]).build(vendor, gpu_direct=True)
    Simulator(os.environ["SIMULATORS"]).build("npu")
