"""vLLM split into a prefill and a decode server must give a single server's answers.

Right answers alone prove nothing, since a decoder can compute the cache by itself. So the bytes
that arrived in its memory are counted too.
"""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

HOST = "127.0.0.1"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# 30 layers of keys and values, with 3 heads of 64 four-byte numbers.
BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4
START_SECONDS_MAX = 600
LOGS = Path(tempfile.mkdtemp(prefix="kvferry-vllm-"))


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


BOOTSTRAP_PORT = free_port()
ENVIRONMENT = os.environ | {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "KVFERRY_LOG": "debug",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).resolve().with_name("stand_in")),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": HOST,
    "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(BOOTSTRAP_PORT),
    "VLLM_NO_USAGE_STATS": "1",
}


@contextmanager
def server(name: str, program: str, *arguments: str) -> Iterator[str]:
    """Runs a server for the length of a `with` block, and gives its URL once it is healthy."""
    print(f"starting {name}", flush=True)
    port = free_port()
    command = [str(Path(sys.executable).with_name(program)), *arguments]
    command += ["--host", HOST, "--port", str(port)]
    with (LOGS / name).open("w") as log:
        process = subprocess.Popen(
            command, env=ENVIRONMENT, stdout=log, stderr=log, start_new_session=True
        )
    try:
        url, deadline = f"http://{HOST}:{port}", time.monotonic() + START_SECONDS_MAX
        while not is_healthy(url):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{name} did not start; see {LOGS / name}")
            time.sleep(1)
        yield url
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_healthy(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True
    return False


def vllm(name: str, model: str, role: str | None = None) -> AbstractContextManager[str]:
    # In bfloat16, even one server's answer depends on where it splits the prompt.
    arguments = ["serve", model, "--dtype", "float32", "--enforce-eager", "--max-model-len", "4096"]
    arguments += ["--kv-cache-memory-bytes", str(1 << 30), "--gpu-memory-utilization", "0.1"]
    arguments += ["--served-model-name", MODEL]
    if role:
        connector = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": name}
        arguments += ["--kv-transfer-config", json.dumps(connector)]
    return server(name, "vllm", *arguments)


def prompts() -> list[str]:
    """No two share a prefix, which a server would have cached."""
    rng = random.Random(0)
    nouns = ["ferry", "river", "harbour", "captain", "storm", "island", "bridge", "market"]
    sentence = "The {} passed the {} on day {}. "
    return [
        f"Log {number}. "
        + "".join(sentence.format(*rng.sample(nouns, 2), rng.randrange(99)) for _ in range(count))
        + "In the end, the"
        for number, count in enumerate([1, 10, 40, 90, 3, 20, 60, 80])
    ]


def answers(url: str) -> list[Any]:
    """Asks half of the prompts in turn, and half at once."""

    def ask(prompt: str) -> Any:
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 16, "temperature": 0}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{url}/v1/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=300) as reply:
            return json.load(reply)

    with ThreadPoolExecutor(4) as pool:
        return [*map(ask, prompts()[:4]), *pool.map(ask, prompts()[4:])]


def main() -> None:
    print(f"logs are in {LOGS}")
    model = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    with vllm("single", model) as url:
        expected = answers(url)
    with ExitStack() as stack:
        prefill = stack.enter_context(vllm("prefill", model, "kv_producer"))
        decode = stack.enter_context(vllm("decode", model, "kv_consumer"))
        arguments = ["--vllm-pd-disaggregation", "--kv-connector", "mooncake"]
        arguments += ["--prefill", prefill, str(BOOTSTRAP_PORT), "--decode", decode]
        arguments += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
        actual = answers(stack.enter_context(server("router", "vllm-router", *arguments)))

    pairs = zip(expected, actual, strict=True)
    equal_count = sum(a["choices"][0]["text"] == b["choices"][0]["text"] for a, b in pairs)
    needed = BYTES_PER_TOKEN * sum(answer["usage"]["prompt_tokens"] - 1 for answer in expected)
    writes = re.findall(r"write to .*: (\d+) bytes by (\S+)", (LOGS / "prefill").read_text())
    received, paths = sum(int(nbytes) for nbytes, _ in writes), {path for _, path in writes}
    print(f"vLLM: {equal_count} of {len(expected)} answers equal the single server's")
    print(f"vLLM: the decoder received {received:,} bytes; the prompts' cache has {needed:,}")
    print(f"vLLM: they came by {', '.join(sorted(paths))}")
    if equal_count < len(expected) or received < needed:
        raise SystemExit("failed")


if __name__ == "__main__":
    main()
