"""The engine, in terms of buffers."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from . import _native
from ._buffers import Memory, memory_of, view_of
from ._errors import ClosedError, Error, NotRegisteredError, TimedOutError
from ._exit import close_with, precede_torch_npu
from ._metrics import Stats, Traffic, from_values
from ._transfer import Path, Pending, Transfer

# Triples of an offset in the local buffer, an offset from the remote address, and a length.
Blocks = Iterable[Sequence[int]]

# Buffers that a frozen peer may yet write, and that must therefore outlive their engine.
_STRANDED: list[dict[object, Memory]] = []


@dataclass(frozen=True, kw_only=True)
class Notification:
    """A message from a peer's application."""

    name: str
    message: str


class Engine:
    """Serves this process's registered memory to peers, and reads and writes theirs.

    `name` is the host by which peers reach it, with a port if it must have a certain one. If
    `metadata` is the URL of an etcd, Redis or HTTP service, any text is a name. With a `token`,
    which replaces `KVFERRY_TOKEN`, it deals only with peers that have the same. With none it admits
    only this user's processes on this host. `timeout` is the seconds that a call may take. By
    default a transfer goes on for as long as it makes progress.

    With the `protocol` "rdma" it uses the NICs in `devices`, such as "mlx5_0,mlx5_1", or else all.
    Then the local buffer of a transfer must be registered too.

    A buffer is a contiguous numpy array, a tensor on a CPU, GPU or NPU, or anything with the buffer
    protocol, and must not be resized or moved while it is in use. A call that takes a device's
    tensor first waits for PyTorch's current stream. Threads may share an engine; a forked child
    must start its own.
    """

    def __init__(
        self,
        name: str,
        *,
        metadata: str = "P2PHANDSHAKE",
        protocol: str = "tcp",
        devices: str = "",
        token: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._native = _native.Engine(
            name, metadata, protocol, devices=devices, token=token, timeout=timeout
        )
        self._registered: dict[object, Memory] = {}
        self._pending = Pending()
        # Also runs at exit, before the interpreter frees memory that peers may be writing.
        close_with(self, _close_or_log, self._native, self._registered, self._pending)

    @property
    def name(self) -> str:
        """What peers call the engine: `host:port`, or with a metadata service its given name."""
        return self._native.name

    def register(self, buffer: object) -> Region:
        """Lets peers read and write `buffer`, and keeps it alive until it is unregistered."""
        return Region(self, memory_of(buffer, writable=True, engine=self._native))

    def allocate(self, nbytes: int) -> memoryview:
        """Memory that is already registered, and is freed with its last view."""
        return view_of(self._native.allocate(nbytes))

    def write(
        self, peer: str, source: object, address: int, blocks: Blocks | None = None
    ) -> Path | None:
        """Copies `source` into the peer's memory at `address`.

        With `blocks`, only those parts move: each is an offset in `source`, an offset from
        `address` and a length, all in bytes. Returns the path that the bytes took, if there were
        any: "device-ipc", "shared-memory", "cross-memory", "rdma" or "tcp".
        """
        memory = memory_of(source, writable=False, engine=self._native)
        return self._native.transfer(peer, True, _place(memory, address, blocks))

    def read(
        self, peer: str, destination: object, address: int, blocks: Blocks | None = None
    ) -> Path | None:
        """Fills `destination` from the peer's memory at `address`. The rest is as in `write`."""
        memory = memory_of(destination, writable=True, engine=self._native)
        return self._native.transfer(peer, False, _place(memory, address, blocks))

    def start_write(
        self, peer: str, source: object, address: int, blocks: Blocks | None = None
    ) -> Transfer:
        """Starts a `write` in the background."""
        return self._start(
            peer, True, memory_of(source, writable=False, engine=self._native), address, blocks
        )

    def start_read(
        self, peer: str, destination: object, address: int, blocks: Blocks | None = None
    ) -> Transfer:
        """Starts a `read` in the background."""
        return self._start(
            peer, False, memory_of(destination, writable=True, engine=self._native), address, blocks
        )

    def _start(
        self, peer: str, is_write: bool, memory: Memory, address: int, blocks: Blocks | None
    ) -> Transfer:
        buffers = [memory]
        native = self._native.submit(peer, is_write, _place(memory, address, blocks), buffers)
        self._pending.add(native, buffers)
        return Transfer(native, self._pending, self)

    def probe(self, peer: str) -> None:
        """Raises unless the peer answers."""
        self._native.probe(peer)

    def notify(self, peer: str, name: str, message: str) -> None:
        """Adds to the peer's `notifications`."""
        self._native.notify(peer, name, message)

    def notifications(self) -> list[Notification]:
        """Takes the notifications that have come since the last call, the earliest first."""
        return [Notification(name=name, message=it) for name, it in self._native.notifications()]

    def stats(self) -> Stats:
        """How many bytes the engine has moved."""
        return from_values(Stats, self._native.stats())

    def traffic(self) -> list[Traffic]:
        """The transfers that the engine has started, by peer, path and direction."""
        return [from_values(Traffic, row) for row in self._native.traffic()]

    def close(self) -> None:
        """Cuts off all peers, cancels the transfers under way and frees the ports.

        It raises as `Region.unregister` does, with all the rest done.
        """
        _close(self._native, self._registered, self._pending)

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kvferry.Engine {self.name!r}>"


class Region:
    """A registered buffer, from `Engine.register`. Leaving a `with` block unregisters it."""

    def __init__(self, engine: Engine, memory: Memory) -> None:
        self._engine = engine
        self._address, self._nbytes = memory.address, memory.nbytes
        self._key = object()
        # The lock is re-entrant, since a signal handler may clean up too.
        self._lock = threading.RLock()
        precede_torch_npu()
        # The owner is held first, so that no exception can leave registered memory free to go.
        engine._registered[self._key] = memory
        try:
            engine._native.register([memory.address], [memory.nbytes])
        except Error:
            del engine._registered[self._key]
            raise

    @property
    def address(self) -> int:
        """Where the region starts, which is the number that peers need."""
        return self._address

    @property
    def nbytes(self) -> int:
        """The region's length in bytes."""
        return self._nbytes

    def unregister(self) -> None:
        """After this returns, no peer reads or writes the buffer. A second call does nothing.

        It raises `TimedOutError` if a peer of this host is frozen in the middle of a copy. The
        buffer is then kept alive, and the call can be repeated.
        """
        with self._lock:
            if self._key not in self._engine._registered:
                return
            try:
                self._engine._native.unregister([self.address])
            except NotRegisteredError:
                pass  # An interrupted call did it.
            except ClosedError:
                # Another thread may be closing it, and peers are cut off only when that is over.
                self._engine.close()
            self._engine._registered.pop(self._key, None)

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()

    def __repr__(self) -> str:
        return f"<kvferry.Region of {self.nbytes} bytes at {self.address:#x}>"


def _place(memory: Memory, address: int, blocks: Blocks | None) -> _native.Blocks:
    triples = [(0, 0, memory.nbytes)] if blocks is None else blocks
    return _native.Blocks.at_offsets(memory.address, memory.nbytes, address, triples)


def _close(native: _native.Engine, registered: dict[object, Memory], pending: Pending) -> None:
    try:
        native.close()
    except TimedOutError:
        _STRANDED.append(registered)
        raise
    finally:
        pending.sweep()
    registered.clear()


def _close_or_log(
    native: _native.Engine, registered: dict[object, Memory], pending: Pending
) -> None:
    try:
        _close(native, registered, pending)
    except TimedOutError as error:
        _native.log_error(str(error))
