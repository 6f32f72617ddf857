"""Waking asyncio tasks when their transfers are done, with one fd for each loop."""

import asyncio
import itertools

from . import _native


class _Watch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.notifier = _native.Notifier()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.ids = itertools.count()
        loop.add_reader(self.notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for wait_id in self.notifier.take():
            future = self.futures.get(wait_id)
            if future is not None and not future.done():
                future.set_result(None)


# Only the loops on which some task waits.
_watches: dict[asyncio.AbstractEventLoop, _Watch] = {}


async def until_done(transfer: _native.Transfer) -> None:
    loop = asyncio.get_running_loop()
    if loop not in _watches:
        _watches[loop] = _Watch(loop)
    watch = _watches[loop]
    wait_id = next(watch.ids)
    future = watch.futures[wait_id] = loop.create_future()
    try:
        transfer.notify_when_done(watch.notifier, wait_id)
        await future
    finally:
        del watch.futures[wait_id]
        if not watch.futures:
            del _watches[loop]
            loop.remove_reader(watch.notifier.fileno())
