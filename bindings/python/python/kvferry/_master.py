"""A store's master, in this process."""

from __future__ import annotations

from . import _native


class Master:
    """Keeps a pool's map of keys, on threads of its own, until it is closed or collected.

    `address` is where it listens; port 0 takes a free one. `token` replaces `KVFERRY_TOKEN`, and
    `lease` is the seconds for which a lookup's promise holds. `kvferry master` has more settings.
    """

    def __init__(
        self, address: str = "127.0.0.1:0", *, token: str | None = None, lease: float | None = None
    ) -> None:
        self._native = _native.Master(address, token, lease)

    @property
    def address(self) -> str:
        """What to give a `Store`."""
        return self._native.address

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Master:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Master({self.address!r})"
