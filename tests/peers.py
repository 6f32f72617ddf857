"""Real second processes, and small helpers for the tests that use them."""

import json
import mmap
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

KIB, MIB = 1 << 10, 1 << 20
HOST = "127.0.0.1"

# Without a mark, two kvferry engines take the same-host path.
over_tcp = pytest.mark.usefixtures("tcp_only")
on_each_path = pytest.mark.usefixtures("each_path")


class Peer:
    """A process whose registered memory we map too, and so can see without its help."""

    def __init__(
        self,
        python=sys.executable,
        *,
        host=HOST,
        metadata=None,
        nbytes=64 * MIB,
        env=None,
        transport=("tcp", ""),
        launcher=(),
    ):
        memory_fd, (replies, reply_fd) = os.memfd_create("peer"), os.pipe()
        os.ftruncate(memory_fd, nbytes)
        self.memory = np.frombuffer(mmap.mmap(memory_fd, 0), np.uint8)
        script = Path(__file__).with_name("peer_main.py")
        settings = host, metadata or "P2PHANDSHAKE", *transport
        self.process = subprocess.Popen(
            [*launcher, python, script, *settings, str(memory_fd), str(reply_fd)],
            stdin=subprocess.PIPE,
            text=True,
            pass_fds=[memory_fd, reply_fd],
            env=os.environ | (env or {}),
        )
        os.close(memory_fd)
        os.close(reply_fd)
        self._replies = os.fdopen(replies)
        self.base, self.port = self.eval("base, engine.get_rpc_port()")
        own_address = f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"
        self.name = host if metadata else own_address

    def start(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def result(self):
        line = self._replies.readline()
        assert line, f"the peer ended with status {self.process.wait()}"
        return json.loads(line)

    def run(self, code):
        self.start(code)
        return self.result()

    def eval(self, expression):
        return self.run(f"result = {expression}")

    def call(self, method, *arguments):
        return self.eval(f"engine.{method}(*{arguments!r})")

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self._replies.close()

    def thread_count(self):
        return len(os.listdir(f"/proc/{self.process.pid}/task"))

    def resident_bytes(self):
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * mmap.PAGESIZE

    def descriptor_count(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))


def build_library(source, tmp_path_factory, *flags):
    library = tmp_path_factory.mktemp("library") / f"{source.stem}.so"
    subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    return library


def noise(nbytes, seed=0):
    """Bytes that are never 0 or 255, so that tests can use those as marks."""
    return np.random.default_rng(seed).integers(1, 255, nbytes, np.uint8)


def assert_moves(engine, peer, seed=0):
    """Writes fresh bytes to the peer with a native engine, and reads them back."""
    data, back = noise(64 * KIB, seed), np.zeros(64 * KIB, np.uint8)
    peer.memory[: len(data)] = 0
    engine.write(peer.name, data, peer.base)
    engine.read(peer.name, back, peer.base)
    assert np.array_equal(peer.memory[: len(data)], data) and np.array_equal(back, data)


def address(array):
    return array.ctypes.data


def scatter(nbytes, size, count, seed):
    """The offsets of distinct blocks, and an index of all their bytes."""
    offsets = np.random.default_rng(seed).choice(nbytes // size, count, replace=False) * size
    return offsets, (offsets[:, None] + np.arange(size)).ravel()


def eventually(condition, seconds=20, pause=0.002):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
    return value


def run_python(code, **env):
    """Runs `code` in a fresh interpreter, which must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=60)
    assert done.returncode == 0, done.stderr
    return done
