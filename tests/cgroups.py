"""Memory limits, in whichever version of cgroups this kernel has mounted."""

import os
import re
from pathlib import Path

from peers import eventually

ROOT = Path("/sys/fs/cgroup")


class Cgroup:
    def __init__(self, limit):
        if own := re.search(r"^\d+:memory:/(.*)$", Path("/proc/self/cgroup").read_text(), re.M):
            parent, limit_file = ROOT / "memory" / own[1], "memory.limit_in_bytes"
        else:
            # In version 2, only the root can have both processes and limited children.
            parent, limit_file = ROOT, "memory.max"
            (ROOT / "cgroup.subtree_control").write_text("+memory")
        self.folder = parent / f"kvferry-{os.getpid()}-{id(self)}"
        self.folder.mkdir()
        (self.folder / limit_file).write_text(str(limit))

    def add(self, process):
        """The memory that it has already stays charged where it was."""
        (self.folder / "cgroup.procs").write_text(str(process.pid))

    def shared_bytes(self):
        return int(re.search(r"^shmem (\d+)", (self.folder / "memory.stat").read_text(), re.M)[1])

    def delete(self):
        eventually(lambda: not (self.folder / "cgroup.procs").read_text())
        self.folder.rmdir()
