"""Transfers that run in the background."""

from collections.abc import Coroutine, Generator
from functools import cached_property
from typing import Any

from . import _native
from ._buffers import Memory

# How bytes moved, as `Engine.write` lists it. Later releases may add paths.
Path = str


class Pending:
    """The transfers that may be using their buffers, even if the application has dropped them."""

    def __init__(self) -> None:
        # The native transfer holds the list too. Emptying it lets the buffer go.
        self._buffers: dict[_native.Transfer, list[Memory]] = {}
        self._sweep_at = 0

    def add(self, transfer: _native.Transfer, buffers: list[Memory]) -> None:
        if len(self._buffers) >= self._sweep_at:
            self.sweep()
        self._buffers[transfer] = buffers

    def release_if_done(self, transfer: _native.Transfer) -> bool:
        if is_done := transfer.done():
            self._buffers.pop(transfer, []).clear()
        return is_done

    def sweep(self) -> None:
        for transfer in list(self._buffers):
            self.release_if_done(transfer)
        self._sweep_at = 2 * len(self._buffers)


class Transfer(Coroutine[Any, Any, None]):
    """A transfer under way: `wait` for it, or `await` it.

    Once it is done, the engine never touches its buffer again.
    """

    def __init__(self, native: _native.Transfer, pending: Pending, engine: object) -> None:
        self._native = native
        self._pending = pending
        # An engine that nobody holds is closed.
        self._engine = engine

    def done(self) -> bool:
        """Whether the transfer has succeeded or failed. Does not block."""
        return self._pending.release_if_done(self._native)

    @property
    def path(self) -> Path | None:
        """The path of the bytes that have arrived so far, if any have."""
        return self._native.path

    def wait(self) -> None:
        """Blocks until the transfer is done, and raises if it failed. Ctrl-C cancels it."""
        try:
            self._native.wait()
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Stops the transfer, unless it is done. That leaves its destination undefined."""
        if not self.done():
            self._native.cancel()
            self.done()

    def __await__(self) -> Generator[Any, Any, None]:
        """Like `wait`. Cancelling the awaiting task cancels the transfer."""
        # Imported here, since asyncio takes longer to load than all of kvferry.
        from ._event_loop import until_done

        try:
            yield from until_done(self._native).__await__()
        finally:
            self.cancel()
        self.wait()

    # As a coroutine of its own, it hears of a task that is cancelled before its first step.

    @cached_property
    def _steps(self) -> Generator[Any, Any, None]:
        return self.__await__()

    def send(self, value: Any, /) -> Any:
        return self._steps.send(value)

    def throw(self, *exception: Any) -> Any:
        self.cancel()
        return self._steps.throw(*exception)

    def close(self) -> None:
        self.cancel()
        self._steps.close()
