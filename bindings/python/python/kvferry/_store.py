"""The store, in terms of buffers."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar

from . import _native
from ._buffers import Memory, memory_of, wait_for_streams_of
from ._engine import Engine
from ._errors import Error, InvalidInputError, NoSpaceError, UnfinishedError
from ._exit import close_with
from ._master import Master

Key = str | bytes
Pin = Literal["soft", "hard"]
Value = TypeVar("Value")
Arguments = ParamSpec("Arguments")

_SEGMENT_DEFAULT = "256MB"
_NO_LIMIT = 2**64 - 1


class PutResults(list[bool]):
    """For each key of a `put_many`, whether the pool had room."""

    # For each key, whether this call stored its value, as `Store.put` tells.
    stored: list[bool]


def _awaitable(
    method: Callable[Arguments, Value],
) -> Callable[Arguments, Coroutine[Any, Any, Value]]:
    @functools.wraps(method)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Coroutine[Any, Any, Value]:
        # Imported here, since asyncio takes longer to load than all of kvferry.
        from ._event_loop import in_thread

        # The stream that counts is the caller's at this moment, and not that of the other thread.
        wait_for_streams_of([*arguments, *options.values()])
        return in_thread(functools.partial(method, *arguments, **options))

    return call


class Store:
    """A client of a pool of KV cache. A miss is `None` or `False`, and an outage is an exception.

    `master` is the address of the pool's master, or `etcd://host:port` for elected masters. With
    none, the store runs one in this process. `segment` is the memory to lend, as bytes or as text
    such as "4GB": by default none, or 256 MB with a master of its own or a disk. `engine` moves
    the bytes, and gives the token and the timeout; by default the store starts one.

    With the folder `disk`, the segment's objects are kept there too, and outlast the process.
    `disk_size` bounds their bytes, and `disk_daily_writes` the bytes that are written in a day.

    Each `tenant` has keys of its own, while all share the pool's space.

    A value is a buffer, as for `Engine`, or a list of buffers that count as laid end to end.
    Threads may share a store; a forked child must make its own.

    The put, get and exists calls and `remove` each have a form to await, such as `get_async`, which
    runs on the event loop's executor. Cancelling one waits for its end, so its buffers are free
    afterwards.
    """

    def __init__(
        self,
        master: str | None = None,
        *,
        segment: int | str | None = None,
        engine: Engine | None = None,
        disk: str | os.PathLike[str] | None = None,
        disk_size: int | str | None = None,
        disk_daily_writes: int | str | None = None,
        tenant: str = "default",
    ) -> None:
        if segment is None:
            segment = 0 if master and disk is None else _SEGMENT_DEFAULT
        limits = [
            None if it is None else _native.parse_size(str(it))
            for it in (disk_size, disk_daily_writes)
        ]
        if disk is None and limits != [None, None]:
            raise InvalidInputError("a disk's limits need the folder `disk`")
        files = None if disk is None else _native.Disk(disk, *limits)
        segment_len = _native.parse_size(str(segment))
        with ExitStack() as owned:
            self._master = owned.enter_context(Master()).address if master is None else master
            self._engine = engine or owned.enter_context(
                Engine(_native.address_towards(self._master))
            )
            self._native = _native.Store(
                self._engine._native, self._master, segment_len, None, files, tenant, waits=True
            )
            owned.callback(self._native.close)
            self._close = close_with(self, owned.pop_all().close)

    @property
    def name(self) -> str:
        """What `prefer` calls the store's segment."""
        return self._native.name

    @property
    def master(self) -> str:
        """The master's address, by which other stores join the pool."""
        return self._master

    def put(
        self,
        key: Key,
        value: object,
        *,
        replace: bool = False,
        replicas: int = 1,
        pin: Pin | None = None,
        prefer: Sequence[str] = (),
    ) -> bool:
        """Stores `value`, and evicts others if it must. Returns whether it stored the value.

        Without `replace` a first value stays, as does one that another client is putting.

        There are up to `replicas` copies, first of all in the segments that `prefer` names. An
        object with a "soft" `pin` is evicted last, and one with a "hard" pin never.
        """
        options = _options(replace, replicas, pin, prefer)
        return bool(_value(self._put([key], [value], options, None)[0]))

    def put_many(
        self,
        keys: Sequence[Key],
        values: Sequence[object],
        *,
        replace: bool = False,
        replicas: int = 1,
        pin: Pin | None = None,
        prefer: Sequence[str] = (),
        group: Key = "",
    ) -> PutResults:
        """A `put` of each, which tells for each whether the pool had room.

        Objects of one `group` are leased and evicted together.
        """
        options = _options(replace, replicas, pin, prefer)
        outcomes = self._put(keys, values, options, [group] * len(keys))
        stored = [None if isinstance(it, NoSpaceError) else _value(it) for it in outcomes]
        results = PutResults(it is not None for it in stored)
        results.stored = [bool(it) for it in stored]
        return results

    def get(self, key: Key) -> bytes | None:
        return self.get_many([key])[0]

    def get_many(self, keys: Sequence[Key]) -> list[bytes | None]:
        return [_value(each) for each in self._native.get(keys, _NO_LIMIT)]

    def get_into(self, key: Key, destination: object) -> int | None:
        """Fills `destination` from its start, and returns the object's length."""
        return self.get_many_into([key], [destination])[0]

    def get_many_into(
        self, keys: Sequence[Key], destinations: Sequence[object]
    ) -> list[int | None]:
        parts = _parts(destinations, self._engine, writable=True)
        lens = self._native.get_into(keys, parts.starts, parts.lens, is_raw=False)
        return [_value(each) for each in lens]

    def exists(self, key: Key) -> bool:
        """True is a promise: the object is not evicted during the master's lease, 10 s by default.

        While a holder that may have the key is silent, this raises `TransferError`.
        """
        return self.exists_many([key])[0]

    def exists_many(self, keys: Sequence[Key]) -> list[bool]:
        return self._native.exists(keys)

    def remove(self, key: Key, *, force: bool = False) -> bool:
        """Whether there was an object. A promised one raises `LeasedError`, unless by `force`."""
        return _value(self._native.remove([key], force)[0]) is not None

    def clear(self, *, force: bool = False) -> int:
        """Removes the whole pool's objects, promised ones only by `force`, and counts them."""
        return self._native.remove_matching(None, force)

    def drain(self) -> int:
        """Moves its segment's objects to other holders, and counts those that found no room.

        It takes up to 25 s. From then on the segment takes no objects.
        """
        return self._native.drain()

    def close(self) -> None:
        """Leaves the pool, and ends whatever it started.

        Objects that may not be evicted first move to other holders. The rest go with its segment.
        """
        self._close()

    put_async = _awaitable(put)
    put_many_async = _awaitable(put_many)
    get_async = _awaitable(get)
    get_many_async = _awaitable(get_many)
    get_into_async = _awaitable(get_into)
    get_many_into_async = _awaitable(get_many_into)
    exists_async = _awaitable(exists)
    exists_many_async = _awaitable(exists_many)
    remove_async = _awaitable(remove)

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        without_login = re.sub(r"^(\w+://)?.*@", r"\1", self._master, flags=re.DOTALL)
        return f"Store({without_login!r})"

    def _put(
        self,
        keys: Sequence[Key],
        values: Sequence[object],
        options: _native.PutOptions,
        groups: Sequence[Key] | None,
    ) -> list[int | Error | None]:
        parts = _parts(values, self._engine, writable=False)
        if not all(map(any, parts.lens)) or not all(keys):
            raise InvalidInputError("a key or a value is empty")
        return self._native.put(keys, parts.starts, parts.lens, options, groups, is_raw=False)


class _Parts(NamedTuple):
    starts: list[list[int]]
    lens: list[list[int]]
    owners: list[list[Memory]]


def _parts(values: Sequence[object], engine: Engine, *, writable: bool) -> _Parts:
    lists = [value if isinstance(value, list | tuple) else [value] for value in values]
    native = engine._native
    owners = [
        [memory_of(part, writable=writable, engine=native) for part in parts] for parts in lists
    ]
    starts = [[part.address for part in parts] for parts in owners]
    return _Parts(starts, [[part.nbytes for part in parts] for parts in owners], owners)


def _options(
    replace: bool, replicas: int, pin: Pin | None, prefer: Sequence[str]
) -> _native.PutOptions:
    if pin not in (None, "soft", "hard"):
        raise InvalidInputError(f'pin must be "soft", "hard" or None, and not {pin!r}')
    if replicas < 1:
        raise InvalidInputError(f"replicas must be at least 1, and not {replicas}")
    return _native.PutOptions(
        replica_count=replicas,
        preferred_segments=[prefer] if isinstance(prefer, str) else prefer,
        is_soft_pinned=pin == "soft" or None,
        is_hard_pinned=pin == "hard",
        replaces=replace,
    )


def _value(outcome: Value | Error | None) -> Value | None:
    if isinstance(outcome, UnfinishedError):
        return None
    if isinstance(outcome, Error):
        raise outcome
    return outcome
