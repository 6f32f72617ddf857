"""Running `kvferry doctor`."""

import json
import os
import subprocess

from pools import PROGRAMS


def examine(*flags, launcher=(), **env):
    """Its findings, each as "level subject: text"."""
    command = [*launcher, PROGRAMS / "kvferry", "doctor", "--json", *map(str, flags)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    report = json.loads(done.stdout)
    assert done.returncode == (0 if report["healthy"] else 1)
    lines = [f"{it['level']} {it['subject']}: {it['text']}" for it in report["findings"]]
    assert report["healthy"] != any(line.startswith("failure") for line in lines)
    return "\n".join(lines)
