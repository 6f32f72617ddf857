"""The manual: its snippets run as typed with only loopback, and its lists agree with the code."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import hosts
from c_programs import prefix
from pools import PROGRAMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These are how the tests came to run.
RUN_ALREADY = "pip install .", "scripts/test"
LOAD_CONFIG = """
from mooncake.mooncake_config import MooncakeConfig
MooncakeConfig.from_file("config")
"""


def commands(page):
    """What a reader would type into one shell, to follow the page."""
    for language, text in SNIPPET.findall(page.read_text()):
        if language == "sh":
            for line in text.splitlines():
                command = line.split(" #")[0].strip()
                if command.startswith("kvferry") and command.endswith("&"):
                    # A reader waits for a server to say that it has started.
                    yield f"out=$(mktemp -p .); exec 3>&1 >$out\n{line}\nexec >&3"
                    yield "until [ -s $out ]; do kill -0 $!; sleep 0.05; done"
                elif command not in RUN_ALREADY:
                    yield line
        elif language == "python":
            yield f"python -c {shlex.quote(text)}"
        elif "master_server_addr" in text:
            yield f"echo {shlex.quote(text)} >config"
            yield "kvferry doctor --config config | grep '^ok  *master'"
            yield from [f"python -c {shlex.quote(LOAD_CONFIG)}"] * (language == "json")
        elif language == "json":
            json.loads(text)
        else:
            assert language in ("text", "mermaid"), f"nothing runs {language!r} in {page.name}"


@pytest.mark.parametrize("page", [it for it in PAGES if [*commands(it)]], ids=lambda it: it.name)
def test_snippets_run_unedited(page, tmp_path, request):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    sidecar = Path(os.environ["SIDECAR"]).parent
    env = {"PATH": f"{PROGRAMS}:{sidecar}:{os.environ['PATH']}", "HOME": tmp_path}
    env |= {"PKG_CONFIG_PATH": prefix() / "lib/pkgconfig", "LD_LIBRARY_PATH": prefix() / "lib"}
    script = "\n".join(commands(page))
    server_count = len(re.findall(r"&( +#.*)?$", script, re.MULTILINE))
    script += f"\n[ $(jobs -pr | wc -l) = {server_count} ]"
    namespace = hosts.Namespace()
    request.addfinalizer(namespace.delete)
    # The servers end with the pid namespace.
    shell = ["unshare", "--pid", "--kill-child", "--mount-proc", "bash", "-euxo", "pipefail", "-c"]
    with namespace.entered():
        subprocess.run([*shell, script], cwd=tmp_path, env=env, check=True, timeout=100)


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, file, anchor)


def shipped_source():
    """With the lines of each Rust string joined."""
    patterns = "*/src/**/*.rs", "bindings/*/src/**/*.rs", "bindings/python/python/**/*.py"
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    return re.sub(r"\\\n\s*", "", "\n".join(file.read_text() for file in files))


def test_settings_page_has_exactly_the_variables_that_the_code_reads():
    names = r"(?:KVFERRY|MC|MOONCAKE|NCCL|XDG)_[A-Z_]*[A-Z]"
    listed = re.findall(f"`({names})`", (ROOT / "docs/settings.md").read_text())
    assert set(listed) == set(re.findall(f'"({names})"', shipped_source()))


@pytest.mark.parametrize("server", ["master", "node", "metadata-server"])
def test_settings_page_has_exactly_the_flags_of(server):
    text = subprocess.check_output([PROGRAMS / "kvferry", server, "--help"], text=True)
    entries = re.split(r"^ +(?:-\w, )?(?=--)", text, flags=re.MULTILINE)[1:]
    entries = {it.split()[0]: " ".join(it.split()) for it in entries}
    section = (ROOT / "docs/settings.md").read_text().split(f"## `kvferry {server}`")[1]
    rows = re.findall(r"^\| (`--.*?) \|(.*)", section.split("\n## ")[0], re.MULTILINE)
    rows = {flag: rest for flags, rest in rows for flag in re.findall("`(.*?)`", flags)}
    # `--master` is an alias, which the help leaves out.
    assert set(rows) - {"--master"} == set(entries) - {"--help", "--version"}
    for flag, entry in entries.items():
        if default := re.search(r"\[default: ([1-9][\w.:]*)]", entry):
            assert default[1] in rows[flag], flag


def test_troubleshooting_quotes_only_messages_that_the_code_has():
    page, source = (ROOT / "docs/troubleshooting.md").read_text(), shipped_source()
    messages = re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)
    assert len(messages) > 20 and [it for it in messages if it not in source] == []
