"""C programs, built as a user would build them: on the installed libraries, with pkg-config."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
COUNT, LEN = 256, 4096


def prefix():
    return Path(os.environ.get("C_PREFIX") or pytest.fail("run the tests with scripts/test"))


def build(source, program, *, compiler="cc", is_static=False):
    query = ["pkg-config", f"--with-path={prefix()}/lib/pkgconfig", "--cflags", "--libs", "kvferry"]
    flags = subprocess.check_output(query + ["--static"] * is_static, text=True)
    if is_static:
        flags = flags.replace("-lkvferry_c", "-l:libkvferry_c.a") + " -Wl,--gc-sections"
    else:
        flags += f" -Wl,-rpath,{prefix()}/lib"
    command = [compiler, "-Wall", "-Wextra", "-Werror", "-o", program, ROOT / source]
    subprocess.run([*command, *flags.split()], check=True)
    return program


def run(*command, **env):
    words, env = [*map(str, command)], os.environ | env
    done = subprocess.run(words, capture_output=True, text=True, env=env, timeout=100)
    assert done.returncode == 0, done.stderr
    return done


def assert_got_the_blocks(peer):
    """What the case `moves` of engine.c leaves."""
    blocks = peer.memory[: 2 * COUNT * LEN].reshape(COUNT, 2, LEN)
    assert (blocks[:, 0] == np.arange(COUNT)[:, None]).all() and not blocks[:, 1].any()
    assert peer.eval("[(it.name, it.msg) for it in engine.get_notifies()]") == [
        ['request "1"', "döne"]
    ]


if __name__ == "__main__":
    build("bindings/c/tests/engine.c", prefix() / "engine")
