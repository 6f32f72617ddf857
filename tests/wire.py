"""Mooncake's protocols on bare sockets, for peers that no real engine would be."""

import contextlib
import itertools
import json
import socket
import struct
import threading
import time

from peers import HOST, MIB

METADATA, NOTIFY, PROBE = 1, 2, 3
READ_V1, WRITE_V1, READ, WRITE = 0x00, 0x01, 0x80, 0x81
OK, REFUSED = b"\0\0\0\0VTCM", b"\1\0\0\0VTCM"


def connect(port):
    return socket.create_connection((HOST, port), timeout=20)


def receive(connection, count):
    """Fewer bytes only if the connection ends."""
    received = bytearray()
    with contextlib.suppress(ConnectionResetError):
        while len(received) < count and (part := connection.recv(count - len(received))):
            received += part
    return bytes(received)


def frame(kind, body):
    return struct.pack("<QB", len(body) + 1, kind) + body


def receive_frame(connection):
    prefix = receive(connection, 9)
    if len(prefix) < 9:
        return None
    length, kind = struct.unpack("<QB", prefix)
    return kind, json.loads(receive(connection, length - 1))


def ask(port, request):
    with connect(port) as connection:
        connection.sendall(request)
        return receive_frame(connection)


def descriptor_of(port):
    return ask(port, frame(METADATA, b"{}"))[1]


def connect_data(port):
    return connect(descriptor_of(port)["tcp_data_port"])


def head(opcode, address, length):
    return struct.pack("<QQB7x", length, address, opcode)


@contextlib.contextmanager
def relay(port, change=lambda part: part):
    """Passes connections on to `port`. Gives its own name, and all that each end has sent."""
    sent = bytearray(), bytearray()

    def pump(source, sink, record):
        with contextlib.suppress(OSError):
            while part := source.recv(MIB):
                record += part
                sink.sendall(change(part))
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def serve(near):
        with connect(port) as far:
            back = threading.Thread(target=pump, args=(far, near, sent[1]), daemon=True)
            back.start()
            pump(near, far, sent[0])
            back.join()

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=accept, args=(listener, serve), daemon=True).start()
        yield f"{HOST}:{listener.getsockname()[1]}", sent
        listener.shutdown(socket.SHUT_RDWR)


def accept(listener, serve):
    def run(connection):
        with connection, contextlib.suppress(OSError):
            serve(connection)

    with contextlib.suppress(OSError):
        while True:
            threading.Thread(target=run, args=listener.accept()[:1], daemon=True).start()


class MockTarget:
    """A Mooncake target of any age, whose memory is at `BASE`."""

    BASE = 0x10000

    def __init__(self, *, version=2, request_count_max=None, pause=0.0, descriptor=None):
        self.memory = bytearray(16 * MIB)
        self.opcodes, self.connections = [], []
        self._request_count_max, self._pause = request_count_max, pause
        self._listeners = [socket.create_server((HOST, 0), backlog=512) for _ in range(2)]
        control_port, data_port = (each.getsockname()[1] for each in self._listeners)
        self.name = f"{HOST}:{control_port}"
        self.descriptor = {
            "name": self.name,
            "protocol": "tcp",
            "buffers": [{"name": self.name, "addr": self.BASE, "length": len(self.memory)}],
            "tcp_data_port": data_port,
            "tcp_proto_version": version,
        } | (descriptor or {})
        for listener, serve in zip(self._listeners, (self._control, self._data), strict=True):
            threading.Thread(target=accept, args=(listener, serve), daemon=True).start()

    def hang_up(self):
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _control(self, connection):
        kind, _ = receive_frame(connection)
        reply = self.descriptor if kind == METADATA else {"name": "", "notify_msg": ""}
        connection.sendall(frame(kind, json.dumps(reply).encode()))

    def _data(self, connection):
        self.connections.append(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in itertools.islice(itertools.count(), self._request_count_max):
            if len(request := receive(connection, 24)) < 24:
                return
            length, address, opcode = struct.unpack("<QQB7x", request)
            self.opcodes.append(opcode)
            time.sleep(self._pause)
            start, status = address - self.BASE, OK if opcode & READ else b""
            if opcode & WRITE_V1:
                payload = receive(connection, length)
                self.memory[start : start + len(payload)] = payload
                connection.sendall(status)
            else:
                connection.sendall(status + self.memory[start : start + length])
