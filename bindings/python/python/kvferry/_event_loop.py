"""Waking asyncio tasks when their transfers are done, with one descriptor for each loop."""

import asyncio
import itertools

from . import _native


class _Watch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.doorbell = _native.Doorbell()
        self.futures: dict[int, asyncio.Future[None]] = {}
        self.tokens = itertools.count()
        loop.add_reader(self.doorbell.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self.doorbell.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


# Only the loops on which some task waits.
_watches: dict[asyncio.AbstractEventLoop, _Watch] = {}


async def until_done(transfer: _native.Transfer) -> None:
    loop = asyncio.get_running_loop()
    if loop not in _watches:
        _watches[loop] = _Watch(loop)
    watch = _watches[loop]
    token = next(watch.tokens)
    future = watch.futures[token] = loop.create_future()
    try:
        transfer.ring_when_done(watch.doorbell, token)
        await future
    finally:
        del watch.futures[token]
        if not watch.futures:
            del _watches[loop]
            loop.remove_reader(watch.doorbell.fileno())
