"""The processes of the soak, each on a host of its own, and the faults that they can have."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import workload

PROGRAM = Path(sys.executable).with_name("kvferry")
LINK_RATE = "500mbit"


class Member:
    pid: int

    def __init__(self, name: str, host: Any) -> None:
        self.name, self.host = name, host
        host.limit(LINK_RATE)

    def usage(self) -> dict[str, int]:
        status = Path(f"/proc/{self.pid}/status").read_text()
        figures = dict(re.findall(r"(\w+):\s+(\d+)", status))
        fd_count = len(os.listdir(f"/proc/{self.pid}/fd"))
        return {"KiB": int(figures["RssAnon"]), "threads": int(figures["Threads"]), "fds": fd_count}

    def pause(self, seconds: float) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(self.pid, signal.SIGCONT)

    def cut(self, seconds: float, packets: str = "") -> None:
        self.host.drop(packets)
        time.sleep(seconds)
        self.host.heal()

    def lose_packets(self, seconds: float) -> None:
        self.cut(seconds, "numgen random mod 10 0")

    def slow(self, seconds: float) -> None:
        self.host.limit("5mbit")
        time.sleep(seconds)
        self.host.limit(LINK_RATE)


class Server(Member):
    """A master or a node. Each start has the same folders."""

    def __init__(self, name: str, host: Any, folder: Path, *words: str) -> None:
        super().__init__(name, host)
        self.words, self.log = words, folder / f"{name}.log"
        self.start()

    def start(self) -> None:
        # Unlike `entered`, this does not depend on the thread that calls it.
        command = ["ip", "netns", "exec", self.host.name, PROGRAM, *self.words]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        self.pid = self.process.pid

    def end(self) -> None:
        self.process.kill()
        self.process.wait()

    def kill(self, seconds: float) -> None:
        self.end()
        time.sleep(seconds)
        self.start()

    def terminate(self, seconds: float) -> None:
        self.process.terminate()
        if self.process.wait(60) != 0:
            raise RuntimeError(f"{self.name} ended with {self.process.returncode} on SIGTERM")
        time.sleep(seconds)
        self.start()


class Client(Member):
    def __init__(self, name: str, host: Any, master: str, neighbour: str, seed: int) -> None:
        super().__init__(name, host)
        self.pipe, far_end = multiprocessing.Pipe()
        arguments = [far_end, host.address, master, neighbour, seed]
        self.process = multiprocessing.get_context("spawn").Process(
            target=workload.serve, args=arguments
        )
        with host.entered():
            self.process.start()
        far_end.close()
        self.pid = self.process.pid or 0

    def receive(self) -> Any:
        if not self.pipe.poll(120):
            raise RuntimeError(f"a call of {self.name} hangs")
        return self.pipe.recv()

    def end(self) -> None:
        self.process.kill()
        self.process.join()
