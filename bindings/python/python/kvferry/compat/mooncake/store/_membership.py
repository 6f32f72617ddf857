"""Joining a pool, lending it memory, and leaving it."""

from __future__ import annotations

import mmap
import random
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar

import kvferry
from kvferry import _native
from kvferry._exit import close_with, precede_torch_npu

from .._codes import on_error
from ..engine import InnerTransferEngine

Value = TypeVar("Value")

_PORTS = range(12300, 14301)
# The errors of a service that is yet to start. The first includes a host that does not resolve.
_EARLY = kvferry.UnreachableError, kvferry.TimedOutError
# The mappings that peers may reach, by start. One that cannot be unregistered stays for ever.
_LENT: dict[int, mmap.mmap | None] = {}


@dataclass
class _Mount:
    # `None` once the store has unmounted it.
    number: int | None
    # `None` for memory of the store's own.
    start: int | None


class Membership:
    """What a successful `setup` leaves. It leaves the pool when it is collected, and at exit."""

    def __init__(
        self,
        name: str,
        metadata: str,
        protocol: str,
        devices: str,
        master: str,
        segment_len: int,
        shared: InnerTransferEngine | None,
        disk: _native.Disk | None,
        tenant: str,
    ) -> None:
        waiting = _native.Waiting()
        with ExitStack() as owned:
            name = name if _has_port(name) else _with_reserved_port(name, owned)
            self.engine = shared or InnerTransferEngine(
                patiently(
                    waiting,
                    lambda: _native.Engine(
                        name,
                        metadata,
                        protocol,
                        devices=devices,
                        ignore_named_port=True,
                        awaits_default_stream=True,
                        is_for_store=True,
                    ),
                )
            )
            if shared is None:
                owned.callback(on_error(None)(self.engine._native.close))
            elif missing := shared._native.missing_nics(devices):
                _native.log_warning(
                    f"the store does not use the NICs {missing}, since the engine that it shares "
                    "lacks them; name them in MC_TE_FILTERS, which that engine reads"
                )
            engine = self.engine._native
            self._mounts: dict[str, _Mount] = {}
            owned.callback(_take_back_all, engine, self._mounts)
            self.store = patiently(
                waiting,
                lambda: _native.Store(engine, master, segment_len, name, disk, tenant, waits=False),
            )
            owned.callback(self.store.close)
            # The length of each buffer that was registered through the store, by its start.
            self.buffers: dict[int, int] = {}
            self.close = close_with(self, owned.pop_all().close)

    def mount(self, start: int, size: int, location: str, mapping: mmap.mmap | None) -> str:
        """Lends one more segment, and returns its id. `mapping` is kept as long as it is lent."""
        precede_torch_npu()
        self.engine._native.register([start], [size], location or "*")
        _LENT[start] = mapping
        try:
            mount = _Mount(self.store.mount(start, size), start)
        except BaseException:
            _take_back(self.engine._native, start)
            raise
        return self._add(mount)

    def allocate_and_mount(self, size: int) -> str:
        return self._add(_Mount(self.store.mount(None, size), None))

    def unmount(self, name: str, moves_all: bool) -> None:
        """This may be repeated after it has failed, as it does while a local peer is stopped."""
        if (mount := self._mounts.get(name)) is None:
            raise kvferry.InvalidInputError(f"no segment with the id {name!r} is mounted")
        if mount.number is not None:
            self.store.unmount(mount.number, moves_all)
            mount.number = None
        _take_back(self.engine._native, mount.start)
        self._mounts.pop(name, None)

    def _add(self, mount: _Mount) -> str:
        name = str(uuid.uuid4())
        self._mounts[name] = mount
        return name


def patiently(waiting: _native.Waiting, attempt: Callable[[], Value]) -> Value:
    """Repeats `attempt` while the service that it needs may be yet to start."""
    while True:
        try:
            return attempt()
        except _EARLY as error:
            if (pause := waiting.pause_after(str(error))) is None:
                raise
        time.sleep(pause)


def _take_back(engine: _native.Engine, start: int | None) -> None:
    if start is not None:
        engine.unregister([start])
        del _LENT[start]


def _take_back_all(engine: _native.Engine, mounts: dict[str, _Mount]) -> None:
    for mount in mounts.values():
        on_error(None)(_take_back)(engine, mount.start)
    mounts.clear()


def _has_port(name: str) -> bool:
    return ":" in name.rpartition("]")[2] and not _is_ipv6(name)


def _is_ipv6(name: str) -> bool:
    with suppress(OSError, ValueError):
        return bool(socket.inet_pton(socket.AF_INET6, name))
    return False


def _with_reserved_port(host: str, owned: ExitStack) -> str:
    """A name that no other store of this host has. Nothing listens on its port."""
    reservation = owned.enter_context(socket.socket())
    for port in random.SystemRandom().sample(_PORTS, len(_PORTS)):
        with suppress(OSError):
            reservation.bind(("", port))
            return f"[{host}]:{port}" if _is_ipv6(host) else f"{host}:{port}"
    raise kvferry.ExhaustedError(f"no port from {_PORTS[0]} to {_PORTS[-1]} is free for a name")
