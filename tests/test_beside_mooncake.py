"""What our package has of Mooncake's, and what happens when pip installs both."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from fnmatch import fnmatchcase
from importlib.metadata import distributions
from pathlib import Path

import pytest

import mooncake.engine
import mooncake.store

OWNERS = {
    "mooncake.engine": mooncake.engine,
    "mooncake.store": mooncake.store,
    "mooncake.engine.TransferEngine()": mooncake.engine.TransferEngine(),
    "mooncake.store.MooncakeDistributedStore()": mooncake.store.MooncakeDistributedStore(),
}
CHECK = """
import mooncake.engine, mooncake.store, mooncake.mooncake_config, sys
for name, module in list(sys.modules.items()):
    assert not name.startswith("mooncake") or "/kvferry/" in module.__file__, name
assert mooncake.engine.TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
"""


def run(*command, check=True):
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def site_of(python):
    return next(Path(python).parents[1].glob("lib/*/site-packages"))


def test_manual_lists_exactly_what_is_missing(mooncake_python):
    manual = (Path(__file__).parents[1] / "docs/mooncake.md").read_text()
    rows = dict(re.findall(r"^\| (.*?) \| (.*) \|$", manual.split("## What is missing")[1], re.M))
    listed = re.findall("`(.*?)`", rows["Methods"] + rows["Classes, functions and constants"])
    code = "import json, mooncake.engine, mooncake.store\n"
    code += f"print(json.dumps([dir(eval(it)) for it in {[*OWNERS]}]))"
    theirs = json.loads(run(mooncake_python, "-c", code).stdout)
    missing = []
    for owner, names in zip(OWNERS.values(), theirs, strict=True):
        for name in (it for it in names if it[0] != "_"):
            assert hasattr(owner, name) != any(fnmatchcase(name, it) for it in listed), name
            if not hasattr(owner, name):
                missing.append(name)
                with pytest.raises(AttributeError, match="kvferry leaves out"):
                    getattr(owner, name)
    # Only Mooncake's build for CUDA has the `_on_cuda` methods.
    assert [it for it in listed if not any(fnmatchcase(name, it) for name in missing)] == [
        "*_on_cuda"
    ]

    def modules(folder):
        return {
            it.name.split(".")[0] for it in folder.iterdir() if not it.name.startswith(("_", "lib"))
        }

    absent = modules(site_of(mooncake_python) / "mooncake") - modules(Path(mooncake.__path__[0]))
    assert absent == set(re.findall("`(.*?)`", rows["Modules and programs"]))


@pytest.fixture
def pack(tmp_path_factory):
    def pack(site, name):
        """A wheel of an installed distribution, less the large libraries that no test loads."""
        [found] = distributions(name=name, path=[str(site)])
        path = tmp_path_factory.mktemp("wheel") / f"{name}-{found.version}-py3-none-any.whl"
        with zipfile.ZipFile(path, "w") as wheel:
            for file in found.files:
                is_made = (
                    file.parts[0] == ".." or file.suffix == ".pyc" or file.name == "direct_url.json"
                )
                is_large = (
                    name != "kvferry"
                    and file.locate().exists()
                    and file.locate().stat().st_size > 1 << 20
                )
                if is_large:
                    wheel.writestr(str(file), b"")
                elif not is_made:
                    wheel.write(file.locate(), str(file))
        return path

    return pack


@pytest.mark.parametrize("is_ours_first", [True, False])
def test_our_modules_stay_ours_whatever_pip_does(pack, mooncake_python, tmp_path, is_ours_first):
    ours = pack(sysconfig.get_path("platlib"), "kvferry")
    theirs = pack(site_of(mooncake_python), "mooncake_transfer_engine_non_cuda")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, doctor = tmp_path / "venv/bin/python", (tmp_path / "venv/bin/kvferry", "doctor")
    pip = sys.executable, "-m", "pip", "--python", python
    for wheel in (ours, theirs) if is_ours_first else (theirs, ours):
        run(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel)
    run(python, "-c", CHECK + "import mooncake.fabric_allocator_utils")
    assert run(tmp_path / "venv/bin/mooncake_master", "--version").stdout.startswith("kvferry")
    assert "`import mooncake` gives kvferry" in run(*doctor).stdout

    run(*pip, "uninstall", "--yes", "mooncake_transfer_engine_non_cuda")
    run(python, "-c", CHECK)
    done = run(*doctor, check=False)
    assert done.returncode == 1 and re.search(
        "mooncake_master.*--force-reinstall", done.stdout, re.DOTALL
    )
    shutil.rmtree(tmp_path / "venv")


def test_package_loads_where_no_pth_file_is_read():
    site = sysconfig.get_path("platlib")
    run(sys.executable, "-S", "-c", f"import sys; sys.path.append({site!r})" + CHECK)


def test_engines_methods_for_cuda_streams_say_that_they_are_left_out():
    engine = mooncake.engine.TransferEngine()
    for name in (f"{a}transfer_{b}_on_cuda" for a in ("", "batch_") for b in ("read", "write")):
        with pytest.raises(AttributeError, match=f"leaves out Mooncake's TransferEngine.{name}"):
            getattr(engine, name)
