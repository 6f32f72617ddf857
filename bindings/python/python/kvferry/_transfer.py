"""Transfers that are prepared, and those that run in the background."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING, Any

from . import _native
from ._buffers import wait_for_stream
from ._errors import CancelledError, Error

# asyncio is imported only where it is used, since it takes longer to load than all of kvferry.
if TYPE_CHECKING:
    import asyncio
    from contextvars import Context

    from ._engine import Engine

# The name of a notification, or its name and its message.
Notify = str | tuple[str, str]
# How bytes moved, as `Engine.write` lists it. Later releases may add paths.
Path = str


class Pending:
    """The transfers that may be using their buffers, even if the application has dropped them."""

    def __init__(self) -> None:
        # The native transfer holds the list too. Emptying it lets the buffer go.
        self._buffers: dict[_native.Transfer, list[object]] = {}
        self._sweep_at = 0

    def add(self, transfer: _native.Transfer, buffers: list[object]) -> None:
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


class PreparedTransfer:
    """A transfer that is described and checked, to be run or started any number of times.

    It keeps its local memory alive, which must not be resized or moved meanwhile. `timeout` limits
    the whole transfer, in seconds. With `notify`, which is a name or a name and a message, the peer
    gets a notification once every byte has arrived.
    """

    def __init__(
        self, engine: Engine, native: _native.Prepared, owner: object, devices: Iterable[Any] = ()
    ) -> None:
        self._engine, self._native, self._owner, self._devices = engine, native, owner, devices

    def run(self, *, timeout: float | None = None, notify: Notify | None = None) -> Path | None:
        """Blocks until the transfer is done, and returns the path that its bytes took."""
        self._wait_for_streams()
        return self._engine._native.run(self._native, timeout, _pair(notify))

    def start(self, *, timeout: float | None = None, notify: Notify | None = None) -> Transfer:
        """Starts the transfer in the background."""
        self._wait_for_streams()
        engine, buffers = self._engine, [self._owner]
        native = engine._native.spawn(self._native, buffers, timeout, _pair(notify))
        engine._pending.add(native, buffers)
        return Transfer(native, engine._pending, engine)

    def _wait_for_streams(self) -> None:
        for device in self._devices:
            wait_for_stream(device)


def _pair(notify: Notify | None) -> tuple[str, str] | None:
    return (notify, "") if isinstance(notify, str) else notify


class Transfer:
    """A transfer under way: `wait` for it, `await` it, or give it to `asyncio.wait` or `gather`.

    Once it is done, the engine never touches its buffer again.
    """

    # By this, asyncio knows an object that has the methods of a future.
    _asyncio_future_blocking = False
    # asyncio reads these from a future that was cancelled, or has failed.
    _cancel_message = _source_traceback = None

    def __init__(self, native: _native.Transfer, pending: Pending, engine: object) -> None:
        self._native = native
        self._pending = pending
        # An engine that nobody holds is closed.
        self._engine = engine
        self._was_cancel_called = False
        self._watch: asyncio.Future[None] | None = None
        self._callbacks: dict[Callable[[Any], object], Callable[[Any], object]] = {}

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

    def cancel(self, msg: object = None) -> bool:
        """Stops the transfer, unless it is done. That leaves its destination undefined.

        Returns whether this call has stopped it. `msg` is asyncio's, and is ignored.
        """
        if self.done():
            return False
        self._was_cancel_called = True
        self._native.cancel()
        return self.cancelled()

    def __await__(self) -> Generator[Any, Any, None]:
        """Like `wait`. Cancelling the awaiting task cancels the transfer."""
        from ._event_loop import watch

        try:
            yield from watch(self._native.notify_when_done)
        finally:
            self.cancel()
        self.wait()

    def cancelled(self) -> bool:
        """Whether `cancel` has stopped the transfer."""
        return self._was_cancel_called and self.done() and isinstance(self._error(), CancelledError)

    def result(self) -> None:
        """Raises as `asyncio.Future.result` does, unless the transfer has succeeded."""
        if error := self.exception():
            raise error

    def exception(self) -> Error | None:
        """Why the transfer failed, as in `asyncio.Future.exception`."""
        import asyncio

        if not self.done():
            raise asyncio.InvalidStateError("the transfer is not done")
        if self.cancelled():
            raise self._make_cancelled_error()
        return self._error()

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """The event loop on which its callbacks run."""
        return self._future.get_loop()

    def add_done_callback(
        self, callback: Callable[[Any], object], *, context: Context | None = None
    ) -> None:
        """Has the event loop call `callback` with the transfer, once that is done."""

        def relay(_: object) -> None:
            # Left in the dict, this closure would keep the transfer and its engine alive.
            self._callbacks.pop(callback, None)
            callback(self)

        self._future.add_done_callback(self._callbacks.setdefault(callback, relay), context=context)

    def remove_done_callback(self, callback: Callable[[Any], object]) -> int:
        """Undoes `add_done_callback`, and counts the calls that it has undone."""
        relay = self._callbacks.pop(callback, None)
        return self._future.remove_done_callback(relay) if relay else 0

    @property
    def _future(self) -> asyncio.Future[None]:
        from ._event_loop import watch

        if self._watch is None or self._watch.get_loop().is_closed():
            self._watch = watch(self._native.notify_when_done)
        return self._watch

    @property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return self.get_loop()

    def _error(self) -> Error | None:
        try:
            self._native.wait()
        except Error as error:
            return error
        return None

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        from ._event_loop import TransferCancelledError

        return TransferCancelledError(str(self._error()))
