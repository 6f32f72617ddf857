"""Memory that stays registered, and alive, until it is unregistered."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from ._buffers import Memory
from ._errors import ClosedError, Error, NotRegisteredError
from ._exit import precede_torch_npu

if TYPE_CHECKING:
    from ._engine import Engine

Value = TypeVar("Value")


class Registration(Generic[Value]):
    """Has `engine` keep `owner` from `register` until `unregister`, which is given its result."""

    def __init__(
        self,
        engine: Engine,
        owner: object,
        register: Callable[[], Value],
        unregister: Callable[[Value], None],
    ) -> None:
        self._engine, self._unregister, self._key = engine, unregister, object()
        # The lock is re-entrant, since a signal handler may clean up too.
        self._lock = threading.RLock()
        precede_torch_npu()
        # The owner is held first, so that no exception can leave registered memory free to go.
        engine._registered[self._key] = owner
        try:
            self.value = register()
        except Error:
            del engine._registered[self._key]
            raise

    def end(self) -> None:
        with self._lock:
            if self._key not in self._engine._registered:
                return
            try:
                self._unregister(self.value)
            except NotRegisteredError:
                pass  # An interrupted call did it.
            except ClosedError:
                # Another thread may be closing it, and peers are cut off only when that is over.
                self._engine.close()
            self._engine._registered.pop(self._key, None)


class Region:
    """A registered buffer, from `Engine.register`. Leaving a `with` block unregisters it."""

    def __init__(self, engine: Engine, memory: Memory) -> None:
        self._address, self._nbytes = address, nbytes = memory.address, memory.nbytes
        native = engine._native
        self._registration = Registration(
            engine,
            memory,
            lambda: native.register([address], [nbytes]),
            lambda _: native.unregister([address]),
        )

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
        self._registration.end()

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()

    def __repr__(self) -> str:
        return f"<kvferry.Region of {self.nbytes} bytes at {self.address:#x}>"
