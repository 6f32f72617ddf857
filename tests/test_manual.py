"""The manual's Python, its `kvferry` commands and its config files, on addresses of loopback.

Its other commands are run by scripts/check-packages, scripts/real-clients and the tests of C.
"""

import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from doctor import examine
from peers import HOST, run_python
from pools import PROGRAMS
from services import Etcd, free_port

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```(sh|python|json|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def steps(page):
    for language, text in SNIPPET.findall(page.read_text()):
        text = text.replace("10.0.0.", "127.0.0.").replace("64GB", "64MB")
        text = text.replace("/mnt/nvme", "nvme").replace("2TB", "64MB")
        if language == "sh":
            # Those for RDMA need a NIC.
            lines = re.findall(r"^kvferry (?!.*rdma)(.*)", text, re.MULTILINE)
            yield from ((language, line) for line in lines)
        elif language == "python" or "master_server_addr" in text:
            yield language, text


def run_command(stack, folder, words, master_port):
    """A server stays up for the rest of its page."""
    is_server = words[0] in ("master", "node", "metadata-server") or "--serve" in words
    extra = {
        "master": [f"--rpc_port={master_port}", "--metrics_port=0"],
        "node": ["--port=0"],
        "bench": ["--seconds=0.01"] * (not is_server),
    }
    command = [PROGRAMS / "kvferry", *words, *extra.get(words[0], [])]
    process = stack.enter_context(subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE))
    stack.callback(process.kill)
    assert process.stdout.readline() if is_server else process.communicate()[0], words
    assert process.poll() == (None if is_server else 0), words


@pytest.mark.parametrize("page", [it for it in PAGES if any(steps(it))], ids=lambda it: it.name)
def test_snippets_run(page, tmp_path, start_service):
    (tmp_path / "trace.jsonl").write_text('{"hash_ids": [1, 2]}\n{"hash_ids": [1, 3]}\n')
    port = start_service(Etcd).port if "e1:2379" in page.read_text() else 0
    # The usual ones may be another program's.
    ports = {usual: str(free_port()) for usual in ("50051", "15000", "8080")}
    with ExitStack() as stack:
        for language, text in steps(page):
            text = text.replace("e1:2379,e2:2379,e3:2379", f"{HOST}:{port}")
            text = re.sub("|".join(ports), lambda usual: ports[usual[0]], text)
            if language == "sh":
                run_command(stack, tmp_path, shlex.split(text, comments=True), ports["50051"])
            elif language == "python":
                run_python(text)
            else:
                (tmp_path / "mooncake.json").write_text(text)
                assert "ok master" in examine("--config", tmp_path / "mooncake.json")


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in anchors, (page.name, file, anchor)
