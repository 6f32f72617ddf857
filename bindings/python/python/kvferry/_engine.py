"""The engine, in terms of buffers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _native
from ._buffers import device_of, memory_of, view_of
from ._cache import Cache
from ._errors import TimedOutError
from ._exit import close_with
from ._metrics import Stats, Traffic, from_values
from ._region import Region
from ._transfer import Notify, Path, Pending, PreparedTransfer, Transfer

# Triples of an offset in the local buffer, an offset from the remote address, and a length.
Blocks = Iterable[Sequence[int]]

# Buffers that a frozen peer may yet write, and that must therefore outlive their engine.
_STRANDED: list[dict[object, object]] = []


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
        self._registered: dict[object, object] = {}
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

    def register_cache(
        self,
        tensors: Iterable[object] | Mapping[Any, object],
        *,
        page_axis: int = 0,
        head_axis: int | None = None,
    ) -> Cache:
        """Registers the tensors of a paged cache, such as one for each layer.

        They may be strided or permuted, and the gaps inside each are registered too. Pages lie
        along `page_axis`. A `head_axis` lets a transfer take only some of the heads.
        """
        return Cache(self, tensors, page_axis, head_axis)

    def allocate(self, nbytes: int) -> memoryview:
        """Memory that is already registered, and is freed with its last view."""
        return view_of(self._native.allocate(nbytes))

    def write(
        self,
        peer: str,
        source: object,
        address: int,
        blocks: Blocks | None = None,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
    ) -> Path | None:
        """Copies `source` into the peer's memory at `address`.

        With `blocks`, only those parts move: each is an offset in `source`, an offset from
        `address` and a length, all in bytes. `timeout` and `notify` are as in `PreparedTransfer`.
        Returns the path that the bytes took, if there were any: "hccs", "device-ipc", "npu-roce",
        "shared-memory", "cross-memory", "shared-ring", "rdma" or "tcp".
        """
        prepared = self.prepare_write(peer, source, address, blocks)
        return prepared.run(timeout=timeout, notify=notify)

    def read(
        self,
        peer: str,
        destination: object,
        address: int,
        blocks: Blocks | None = None,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
    ) -> Path | None:
        """Fills `destination` from the peer's memory at `address`. The rest is as in `write`."""
        prepared = self.prepare_read(peer, destination, address, blocks)
        return prepared.run(timeout=timeout, notify=notify)

    def start_write(
        self,
        peer: str,
        source: object,
        address: int,
        blocks: Blocks | None = None,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
    ) -> Transfer:
        """Starts a `write` in the background."""
        prepared = self.prepare_write(peer, source, address, blocks)
        return prepared.start(timeout=timeout, notify=notify)

    def start_read(
        self,
        peer: str,
        destination: object,
        address: int,
        blocks: Blocks | None = None,
        *,
        timeout: float | None = None,
        notify: Notify | None = None,
    ) -> Transfer:
        """Starts a `read` in the background."""
        prepared = self.prepare_read(peer, destination, address, blocks)
        return prepared.start(timeout=timeout, notify=notify)

    def prepare_write(
        self, peer: str, source: object, address: int, blocks: Blocks | None = None
    ) -> PreparedTransfer:
        """Describes and checks a `write` once, to be started many times."""
        return self._prepare(peer, True, source, address, blocks)

    def prepare_read(
        self, peer: str, destination: object, address: int, blocks: Blocks | None = None
    ) -> PreparedTransfer:
        """Describes and checks a `read` once, to be started many times."""
        return self._prepare(peer, False, destination, address, blocks)

    def _prepare(
        self, peer: str, is_write: bool, buffer: object, address: int, blocks: Blocks | None
    ) -> PreparedTransfer:
        memory = memory_of(buffer, writable=not is_write, engine=self._native)
        triples = [(0, 0, memory.nbytes)] if blocks is None else blocks
        placed = _native.Blocks.at_offsets(memory.address, memory.nbytes, address, triples)
        native, device = _native.Prepared(peer, is_write, placed), device_of(buffer)
        return PreparedTransfer(self, native, memory, () if device is None else (device,))

    def probe(self, peer: str) -> None:
        """Raises unless the peer answers."""
        self._native.probe(peer)

    def notify(self, peer: str, name: str, message: str) -> None:
        """Adds to the peer's `notifications`."""
        self._native.notify(peer, name, message)

    def notifications(self, *, timeout: float | None = None) -> list[Notification]:
        """Takes the notifications that have come since the last call, the earliest first.

        If there is none, it waits for one for up to `timeout` seconds.
        """
        taken = self._native.notifications(timeout)
        return [Notification(name=name, message=message) for name, message in taken]

    async def notifications_async(self) -> list[Notification]:
        """As `notifications`, once there is at least one. To cancel it loses none."""
        from ._event_loop import watch

        while not (taken := self.notifications()):
            await watch(self._native.notify_when_notified)
        return taken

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


def _close(native: _native.Engine, registered: dict[object, object], pending: Pending) -> None:
    try:
        native.close()
    except TimedOutError:
        _STRANDED.append(registered)
        raise
    finally:
        pending.sweep()
    registered.clear()


def _close_or_log(
    native: _native.Engine, registered: dict[object, object], pending: Pending
) -> None:
    try:
        _close(native, registered, pending)
    except TimedOutError as error:
        _native.log_error(str(error))
