"""The C API, from C programs in processes of their own."""

import os
import re
import signal
import subprocess
from subprocess import PIPE

import pytest

import services
from c_programs import assert_got_the_blocks, build, prefix, run
from peers import over_tcp

VALGRIND = "valgrind", "-q", "--error-exitcode=99", "--leak-check=full", "--fair-sched=yes"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return build("bindings/c/tests/engine.c", tmp_path_factory.mktemp("c") / "engine")


@pytest.mark.parametrize("is_static", [False, True])
def test_engine_example_is_clean_under_valgrind(tmp_path, is_static):
    example = build("examples/c/hand_over.c", tmp_path / "example", is_static=is_static)
    assert ("kvferry" in run("ldd", example).stdout.replace(str(tmp_path), "")) != is_static
    assert run(*VALGRIND, example).stdout == "request-1 is done: keys and values\n"


def test_store_example_is_clean_under_valgrind(tmp_path, master):
    example = build("examples/c/share_cache.c", tmp_path / "example")
    assert run(*VALGRIND, example, master.address).stdout == "keys and values\n"


def test_library_links_and_runs_under_mooncakes_name(tmp_path):
    source, libraries = tmp_path / "program.c", prefix() / "lib"
    source.write_text(
        "void *mooncake_store_create(); int main() { return !mooncake_store_create(); }"
    )
    run("cc", "-o", tmp_path / "program", source, f"-L{libraries}", "-ltransfer_engine")
    run(tmp_path / "program", LD_LIBRARY_PATH=str(libraries))


def test_library_exports_the_header_and_no_more(tmp_path):
    declared = re.findall(
        r"^\w[\w *]*?(\w+)\(", (prefix() / "include/kvferry/kvferry.h").read_text(), re.M
    )
    exported = run("nm", "-D", "--defined-only", "-j", prefix() / "lib/libkvferry_c.so").stdout
    assert sorted(exported.split()) == sorted(declared) and len(declared) > 40
    source = tmp_path / "program.cc"
    source.write_text("#include <kvferry.h>\nint main() { return !mooncake_store_create(); }")
    run(build(source, tmp_path / "program", compiler="c++"))


def test_batch_goes_both_ways_and_notifies(program, any_peer):
    assert run(program, "moves", any_peer.name, any_peer.base).stdout == '0 - {"nics":[]}\n'
    assert_got_the_blocks(any_peer)


def test_failure_stays_in_its_group(program, peer):
    assert f'cannot read from "{peer.name}"' in run(program, "fails", peer.name, peer.base).stderr
    assert peer.eval("len(engine.get_notifies())") == 0


@over_tcp
def test_busy_batch_ends_with_its_engine(program, peer):
    with subprocess.Popen(
        [program, "hangs", peer.name, str(peer.base)], stdin=PIPE, stdout=PIPE
    ) as it:
        assert it.stdout.readline() == b"open\n"
        peer.freeze()
        it.stdin.close()
        assert it.wait(10) == 0


def test_misuse_gives_errors_that_name_it(program):
    log = run(*VALGRIND, program, "is_misused").stderr
    for cause in "0x0 is no engine", "not UTF-8", "status is null", "2 is no opcode", "before any":
        assert cause in log
    assert "panicked" not in log


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, None])
def test_graceful_shutdown_takes_the_engine_off_its_service(program, start_service, ending):
    service, key = start_service(services.Http), "mooncake/rpc_meta/127.0.0.1:1"
    env = os.environ | {"METADATA": service.url}
    with subprocess.Popen([program, "shuts_down"], stdin=PIPE, stdout=PIPE, env=env) as process:
        assert process.stdout.readline() == b"up\n" and service.get(key)
        assert not service.get("mooncake/rpc_meta/child")
        process.send_signal(ending) if ending else process.stdin.close()
        assert process.wait(10) == -(ending or 0) and not service.get(key)


def test_store_shares_a_pool_with_python(tmp_path, master, store):
    assert store.put("theirs", b"Python\0") == 0
    run(*VALGRIND, build("bindings/c/tests/store.c", tmp_path / "store"), master.address)
    assert store.get_batch(["theirs", "lost", "ours"]) == [b"", b"", b"C"]
