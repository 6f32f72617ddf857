"""Waking asyncio tasks when the engine has something for them, with one fd for each loop."""

import asyncio
import itertools
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from . import _native
from ._errors import CancelledError

Value = TypeVar("Value")


class TransferCancelledError(CancelledError, asyncio.CancelledError):
    """The result of a cancelled transfer, for asyncio and for `except kvferry.Error` alike."""


class _Waits:
    """The futures of one loop that the engine has yet to finish."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self.notifier = _native.Notifier()
        # Each with what keeps its wait alive in the engine.
        self.futures: dict[int, tuple[asyncio.Future[None], object]] = {}
        self.ids = itertools.count()
        loop.add_reader(self.notifier.fileno(), self._wake)

    def forget(self, wait_id: int) -> None:
        del self.futures[wait_id]
        if not self.futures:
            del _waits[self.loop]
            self.loop.remove_reader(self.notifier.fileno())

    def _wake(self) -> None:
        for wait_id in self.notifier.take():
            if wait_id in self.futures and not (future := self.futures[wait_id][0]).done():
                future.set_result(None)


# Only the loops on which something waits.
_waits: dict[asyncio.AbstractEventLoop, _Waits] = {}


def watch(start: Callable[[_native.Notifier, int], object]) -> asyncio.Future[None]:
    """A future of this thread's loop, which is done once the wait that `start` begins has ended."""
    loop = asyncio.get_event_loop()
    if loop not in _waits:
        # A loop that is closed under a wait never calls `forget`.
        for closed in [other for other in list(_waits) if other.is_closed()]:
            _waits.pop(closed, None)
        _waits[loop] = _Waits(loop)
    waits, future = _waits[loop], loop.create_future()
    wait_id = next(waits.ids)
    waits.futures[wait_id] = future, start(waits.notifier, wait_id)
    future.add_done_callback(lambda _: waits.forget(wait_id))
    return future


async def in_thread(call: Callable[[], Value]) -> Value:
    """Runs a blocking call. A cancellation waits for its end, since it may be using a buffer."""
    # The call is made if the executor takes this lock first, and skipped if a cancellation does.
    turn = threading.Lock()
    loop = asyncio.get_running_loop()
    future = loop.run_in_executor(None, lambda: call() if turn.acquire(blocking=False) else None)
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        has_started = not turn.acquire(blocking=False)
        while has_started and not future.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        # Any error is taken, so that asyncio does not log it as forgotten.
        if not future.cancel():
            future.exception()
        raise
    return cast(Value, future.result())
