"""vLLM, split into prefill and decode or sharing a store, must give a single server's answers.

Right answers alone prove nothing, since a server can compute the cache by itself. So the bytes that
moved are counted too. The argument is a folder that has Mooncake's own package.
"""

import functools
import json
import random
import secrets
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from servers import HOST, fetch, free_port, is_listening, moved, pool, program

from hosts import Network

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# 30 layers of keys and values, with 3 heads of 64 four-byte numbers.
BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4
TOKENS_PER_BLOCK = 128
STAND_IN = Path(__file__).resolve().with_name("stand_in")
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONPATH": str(STAND_IN),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
}


@dataclass
class Server:
    url: str
    bootstrap_port: int
    metrics: str

    def moved(self, direction: str, name: str = "transfer") -> int:
        return moved(fetch(f"http://{self.metrics}/metrics"), direction, name)


@dataclass
class Setup:
    connector: dict[str, Any] | None
    env: dict[str, str]
    address: str = HOST
    # The command under which the server runs.
    wrapper: Sequence[str] = ()


@functools.cache
def model() -> str:
    return str(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


@contextmanager
def vllm(*setups: Setup) -> Iterator[list[Server]]:
    """Starts them all at once."""
    # In bfloat16, even one server's answer depends on where it splits the prompt.
    common = ["serve", model(), "--dtype", "float32", "--enforce-eager", "--max-model-len", "4096"]
    common += ["--kv-cache-memory-bytes", str(1 << 30), "--gpu-memory-utilization", "0.1"]
    common += ["--served-model-name", MODEL]
    with ExitStack() as stack:
        started = []
        for setup in setups:
            host, port = setup.address, free_port()
            server = Server(f"http://{host}:{port}", free_port(), f"{host}:{free_port()}")
            env = (
                ENVIRONMENT | setup.env | {"KVFERRY_METRICS": server.metrics, "VLLM_HOST_IP": host}
            )
            env["VLLM_MOONCAKE_BOOTSTRAP_PORT"] = str(server.bootstrap_port)
            flags = [*common, "--host", host, "--port", str(port)]
            if setup.connector:
                flags += ["--kv-transfer-config", json.dumps(setup.connector)]
            running = program("vllm", *flags, wrapper=setup.wrapper, **env)
            started.append((server, stack.enter_context(running)))
        for server, wait_until in started:
            wait_until(lambda url=server.url: fetch(f"{url}/v1/models"))  # type: ignore[misc]
        yield [server for server, _ in started]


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


def report(case: str, expected: list[Any], actual: list[Any], nbytes: int, needed: int) -> None:
    pairs = zip(expected, actual, strict=True)
    equal_count = sum(a["choices"][0]["text"] == b["choices"][0]["text"] for a, b in pairs)
    print(f"vLLM, {case}: {equal_count} of {len(expected)} answers equal the single server's;")
    print(f"  {nbytes:,} bytes arrived, and the prompts' cache has {needed:,}", flush=True)
    if equal_count < len(expected) or nbytes < needed:
        raise SystemExit("failed")


def connector_for(role: str) -> dict[str, Any]:
    connector = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": role}
    return connector | {"kv_connector_extra_config": {"mooncake_protocol": "tcp"}}


def routed_answers(prefill: Server, decode: Server) -> list[Any]:
    port = free_port()
    flags = ["--vllm-pd-disaggregation", "--kv-connector", "mooncake", "--host", HOST]
    flags += ["--prefill", prefill.url, str(prefill.bootstrap_port), "--decode", decode.url]
    flags += ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    with program("vllm-router", *flags, "--port", port, wrapper=(), **ENVIRONMENT) as wait_until:
        wait_until(lambda: fetch(f"http://{HOST}:{port}/health") is not None)
        return answers(f"http://{HOST}:{port}")


def prompt_bytes(expected: list[Any]) -> int:
    return BYTES_PER_TOKEN * sum(int(it["usage"]["prompt_tokens"]) - 1 for it in expected)


def check_split(expected: list[Any], mooncake_role: str | None) -> None:
    def side(role: str) -> Setup:
        mooncake = {"PYTHONPATH": f"{STAND_IN}:{sys.argv[1]}", "KVFERRY_AS_MOONCAKE": "0"}
        return Setup(connector_for(role), mooncake if role == mooncake_role else {})

    with vllm(side("kv_producer"), side("kv_consumer")) as (prefill, decode):
        actual = routed_answers(prefill, decode)
        nbytes = (
            decode.moved("write", "served")
            if mooncake_role == "kv_producer"
            else prefill.moved("write")
        )
        # Mooncake's side serves no metrics, which shows that it is Mooncake.
        for role, server in ("kv_producer", prefill), ("kv_consumer", decode):
            assert is_listening(int(server.metrics.partition(":")[2])) == (role != mooncake_role)
    case = f"prefill/decode with Mooncake as {mooncake_role}" if mooncake_role else "prefill/decode"
    report(case, expected, actual, nbytes, prompt_bytes(expected))


def check_two_hosts(expected: list[Any]) -> None:
    """Each server has a network and pids of its own, as on another host, and only the token set."""
    network, env = Network(), {"KVFERRY_TOKEN": secrets.token_hex(32)}

    def side(role: str) -> Setup:
        host = network.add_host()
        wrapper = "ip", "netns", "exec", host.name, "unshare", "--pid", "--fork", "--mount-proc"
        return Setup(connector_for(role), env, host.address, wrapper)

    with ExitStack() as stack:
        stack.callback(network.delete)
        stack.enter_context(network.add_host().entered())
        prefill, decode = stack.enter_context(vllm(side("kv_producer"), side("kv_consumer")))
        actual, nbytes = routed_answers(prefill, decode), prefill.moved("write")
        assert 'path="tcp"' in fetch(f"http://{prefill.metrics}/metrics")
    report("prefill/decode on two hosts", expected, actual, nbytes, prompt_bytes(expected))


@contextmanager
def store_servers(count: int, settings: dict[str, Any]) -> Iterator[list[Server]]:
    with tempfile.NamedTemporaryFile("w") as file:
        json.dump(settings, file)
        file.flush()

        def side() -> Setup:
            connector = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
            extra = {"kv_connector_extra_config": {"lookup_rpc_port": free_port()}}
            return Setup(connector | extra, {"MOONCAKE_CONFIG_PATH": file.name})

        with vllm(*(side() for _ in range(count))) as servers:
            yield servers


def block_bytes(expected: list[Any]) -> int:
    blocks = sum((int(it["usage"]["prompt_tokens"]) - 1) // TOKENS_PER_BLOCK for it in expected)
    return blocks * TOKENS_PER_BLOCK * BYTES_PER_TOKEN


def check_store(expected: list[Any]) -> None:
    with pool() as settings, store_servers(2, settings | {"global_segment_size": "512MB"}) as both:
        answers(both[0].url)
        actual, nbytes = answers(both[1].url), both[1].moved("read")
    report("a store for two servers", expected, actual, nbytes, block_bytes(expected))


def check_disk(expected: list[Any]) -> None:
    """In a standalone store, master and node are killed between two servers' requests."""

    def figure(name: str) -> int:
        lines = fetch(f"http://{HOST}:{settings['master_metrics_port']}/metrics").splitlines()
        return next(int(it.split()[1]) for it in lines if it.startswith(f"master_disk_{name} "))

    port, standalone = free_port(), {"mode": "standalone-store", "enable_offload": True}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as first_pool:
        settings = first_pool.enter_context(pool(Path(folder), port))
        with store_servers(2, settings | standalone) as (first, second):
            answers(first.url)
            # A server stores its blocks after it has answered.
            time.sleep(3)
            assert figure("unwritten_bytes") == 0
            first_pool.close()
            with pool(Path(folder), port) as settings:
                actual, nbytes = answers(second.url), second.moved("read")
                nbytes = min(nbytes, figure("loaded_bytes_total"))
    report(
        "a prefix from the disk of a killed pool", expected, actual, nbytes, block_bytes(expected)
    )


def main() -> None:
    with vllm(Setup(None, {})) as [single]:
        expected = answers(single.url)
    check_store(expected)
    check_disk(expected)
    for mooncake_role in None, "kv_producer", "kv_consumer":
        check_split(expected, mooncake_role)
    check_two_hosts(expected)


if __name__ == "__main__":
    main()
