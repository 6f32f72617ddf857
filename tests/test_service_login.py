"""Metadata services that ask for a password, or speak TLS."""

import base64
import contextlib
import http.server
import ssl
import threading

import pytest

import kvferry
from peers import HOST, run_python
from services import Etcd, Http, Redis, free_port, output

PASSWORD, ESCAPED = "hush@/:,x", "hush%40%2F%3A%2Cx"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """A folder with two authorities, and a server and a client whom the first has signed."""
    folder = tmp_path_factory.mktemp("pki")

    def make(name, *flags):
        output(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
            *("-nodes", "-subj", f"/CN={name}", "-keyout", folder / f"{name}.key"),
            *("-out", folder / f"{name}.pem", *flags),
        )

    make("ca")
    make("other-ca")
    for name in "server", "client":
        make(
            *(name, "-CA", folder / "ca.pem", "-CAkey", folder / "ca.key"),
            *("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName=IP:{HOST}"),
        )
    return folder


@pytest.fixture
def settings(monkeypatch):
    def apply(prefix="KVFERRY_METADATA", **values):
        for name, value in values.items():
            monkeypatch.setenv(f"{prefix}_{name}", str(value))

    return apply


def assert_works(url):
    with kvferry.Engine("a", metadata=url) as engine, engine.register(bytearray(1)):
        engine.probe("a")


def assert_fails(url, cause):
    with pytest.raises(kvferry.ServiceError, match=cause) as error:
        kvferry.Engine("a", metadata=url)
    assert "hush" not in str(error.value)


def test_etcd_user_needs_only_mooncakes_keys(start_service, settings):
    etcd = start_service(Etcd)
    for command in [
        *("user add root:root", "user grant-role root root"),
        f"user add kv --new-user-password={PASSWORD}",
        *("role add kv", "role grant-permission kv --prefix readwrite mooncake/"),
        "user grant-role kv kv",
    ]:
        etcd.ask(*command.split())
    etcd.ask("auth", "enable")
    server = f"{HOST}:{etcd.port}"
    assert_fails(etcd.url, "user name is empty")
    assert_fails(f"etcd://kv:hush@{server}", "invalid user ID or password")
    assert_fails(f"etcd://kv:hush@{server},{server}", "invalid user ID or password")
    assert_works(f"etcd://kv:{PASSWORD}@{server}")
    assert_works(f"kv:{ESCAPED}@{server},{server}")
    settings(USERNAME="kv", PASSWORD=f"'{PASSWORD}'\n")
    assert_works(etcd.url)

    with kvferry.Engine("a", metadata=etcd.url) as engine:
        # That voids the engine's login token.
        for verb in "disable", "enable":
            etcd.ask("--user=root:root", "auth", verb)
        with engine.register(bytearray(7)):
            assert b'"length":7' in etcd.ask("--user=root:root", "get", "mooncake/ram/a")


def test_redis_takes_mooncakes_settings(start_service, settings):
    user = ("--user", "kv", "on", f">{PASSWORD}", "~mooncake/*", "+@all")
    redis = start_service(Redis, "--requirepass", "hush-default", *user)
    server = f"{HOST}:{redis.port}"
    assert_fails(redis.url, "(?i)auth")
    assert_fails(f"redis://kv:hush@{server}", "invalid username-password")
    assert_works(f"redis://:hush-default@{server}")
    settings("MC_REDIS", USERNAME="kv", PASSWORD=PASSWORD, DB_INDEX=" 3")
    for url, database in (redis.url, 3), (f"{redis.url}/5", 5):
        with kvferry.Engine("a", metadata=url):
            login = ("--no-auth-warning", "-a", "hush-default", "-n", database)
            assert redis.ask(*login, "dbsize") == b"2"


def test_redis_without_logins_does_not_get_the_password_quoted(start_service):
    redis = start_service(Redis, "--rename-command", "AUTH", "")
    assert_fails(f"redis://:hush@{HOST}:{redis.port}", "lacks the AUTH")


def tls_etcd(pki, start_service, stack):
    flags = [f"--cert-file={pki}/server.pem", f"--key-file={pki}/server.key"]
    flags += [f"--trusted-ca-file={pki}/ca.pem", "--client-cert-auth"]
    return "etcd://" + start_service(Etcd, *flags, scheme="https").origin


def tls_redis(pki, start_service, stack):
    flags = ["--tls-cert-file", pki / "server.pem", "--tls-key-file", pki / "server.key"]
    flags += ["--tls-ca-cert-file", pki / "ca.pem", "--tls-port", port := free_port()]
    start_service(Redis, *flags)
    return f"rediss://{HOST}:{port}"


def tls_http(pki, start_service, stack):
    """Our server, behind a proxy that adds TLS and asks for a password."""
    backend = start_service(Http)

    class Proxy(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = 401, b""
            login = base64.b64encode(f"kv:{PASSWORD}".encode()).decode()
            if self.headers["Authorization"] == f"Basic {login}":
                status, reply = backend.ask(self.command, self.path, body)
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_PUT = do_DELETE = forward

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "ca.pem")
    context.load_cert_chain(pki / "server.pem", pki / "server.key")
    context.verify_mode = ssl.CERT_REQUIRED
    proxy = stack.enter_context(http.server.ThreadingHTTPServer((HOST, 0), Proxy))
    proxy.socket = context.wrap_socket(proxy.socket, server_side=True)
    threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
    stack.callback(proxy.shutdown)
    return f"https://kv:{ESCAPED}@{HOST}:{proxy.server_port}/metadata?tenant=1"


@pytest.mark.parametrize("start", [tls_etcd, tls_redis, tls_http])
def test_both_ends_check_certificates(start, pki, start_service, settings, tmp_path):
    with contextlib.ExitStack() as stack:
        url = start(pki, start_service, stack)
        assert_fails(url, "UnknownIssuer")
        settings(CA=pki / "ca.pem")
        assert_fails(url, "fails")
        settings(CERT=pki / "client.pem", KEY=pki / "client.key")
        assert_works(url)
        settings(CA=pki / "other-ca.pem")
        assert_fails(url, "UnknownIssuer")

        text = "".join((pki / name).read_text() for name in ["client.pem", "client.key"])
        edited = tmp_path / "both.pem"
        edited.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", " \r\n  ").encode())
        settings(CA="", CERT=edited, KEY="")
        done = run_python(
            f"import kvferry; kvferry.Engine('a', metadata={url!r}).probe('a')",
            SSL_CERT_FILE=str(pki / "ca.pem"),
            KVFERRY_LOG="trace",
        )
        assert "is up" in done.stderr and "hush" not in done.stderr


@pytest.mark.parametrize(
    ("name", "file"), [("CA", "missing.pem"), ("CA", "ca.key"), ("KEY", "client.pem")]
)
def test_wrong_file_is_named(pki, settings, name, file):
    settings(**{"CERT": pki / "client.pem", "KEY": pki / "client.key", name: pki / file})
    with pytest.raises(kvferry.InvalidInputError, match=f"KVFERRY_METADATA_{name} names .*{file}"):
        kvferry.Engine(HOST, metadata=f"{HOST}:{free_port()}")
