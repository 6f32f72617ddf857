"""Transfers that run in the background."""

from collections.abc import Generator
from typing import Any

from . import _native


class Transfer:
    """A transfer under way: `wait` for it, or `await` it.

    Once it is done, the engine never touches its buffer again.
    """

    def __init__(self, native: _native.Transfer, pending: "Pending") -> None:
        self._native = native
        self._pending = pending
        pending.add(native)

    def done(self) -> bool:
        """Whether it has succeeded or failed. Does not block."""
        return self._native.done()

    def wait(self) -> None:
        """Blocks until it is done, and raises if it failed. Ctrl-C cancels it."""
        try:
            self._native.wait()
        finally:
            self._pending.discard(self._native)

    def cancel(self) -> None:
        """Stops it, unless it is done. That leaves its destination undefined."""
        self._native.cancel()
        self._pending.discard(self._native)

    def __await__(self) -> Generator[Any, None, None]:
        """Like `wait`. Cancelling the awaiting task cancels the transfer."""
        # Imported here, since asyncio takes longer to load than all of kvferry.
        from ._event_loop import until_done

        try:
            yield from until_done(self._native).__await__()
        finally:
            self.cancel()
        self.wait()


class Pending:
    """Keeps transfers going whose `Transfer` the application has dropped."""

    def __init__(self) -> None:
        self._transfers: set[_native.Transfer] = set()
        self._sweep_at = 0

    def add(self, transfer: _native.Transfer) -> None:
        if len(self._transfers) >= self._sweep_at:
            self._transfers -= {each for each in list(self._transfers) if each.done()}
            self._sweep_at = 2 * len(self._transfers)
        self._transfers.add(transfer)

    def discard(self, transfer: _native.Transfer) -> None:
        self._transfers.discard(transfer)
