"""The calls that read parts of objects."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import kvferry
from kvferry import _native

from ._codes import INVALID, LEASE_EXPIRED, code_of, codes_of
from ._puts import Key, Keys, Word, Words
from ._session import Session

Nested = Sequence[Sequence[Words]]


class _Fragment(NamedTuple):
    position: int
    offset: Word
    start: Word
    size: Word


class Ranges(Session):
    """A get session keeps one value of its key in place, however many calls read it."""

    def __init__(self) -> None:
        super().__init__()
        self._sessions: dict[bytes, tuple[_native.Reading, int]] = {}

    def close(self) -> int:
        self._sessions.clear()
        return super().close()

    def batch_get_session_start(self, keys: Keys) -> list[int]:
        try:
            reading = self._joined.store.open(keys)
        except kvferry.Error as error:
            return [code_of(error)] * len(keys)
        # Sessions that are never ended must not each keep a connection.
        self.batch_get_session_end(
            [key for key, (old, _) in self._sessions.copy().items() if old.is_expired()]
        )
        codes = [min(code, 0) for code in codes_of(reading.lens())]
        self.batch_get_session_end([key for key, code in zip(keys, codes, strict=True) if code])
        self._sessions.update(
            {_bytes(key): (reading, at) for at, key in enumerate(keys) if not codes[at]}
        )
        return codes

    def batch_get_session_end(self, keys: Keys) -> int:
        for key in keys:
            self._sessions.pop(_bytes(key), None)
        return 0

    def batch_get_into_multi_buffer_ranges(
        self,
        keys: Keys,
        all_buffer_ptrs: Sequence[Words],
        all_sizes: Sequence[Words],
        all_src_offsets: Sequence[Words],
    ) -> list[int]:
        """Gives the bytes that were read of each key, which needs a session."""
        results = [INVALID] * len(keys)
        if not _pair_up(keys, all_buffer_ptrs, all_sizes, all_src_offsets):
            return results
        batches: defaultdict[_native.Reading, list[tuple[int, _Fragment]]] = defaultdict(list)
        for at, row in enumerate(zip(all_src_offsets, all_buffer_ptrs, all_sizes, strict=True)):
            if (session := self._sessions.get(_bytes(keys[at]))) and _pair_up(*row):
                results[at], (reading, position) = 0, session
                batches[reading] += [
                    (at, _Fragment(position, *it)) for it in zip(*row, strict=True)
                ]
        for reading, batch in batches.items():
            codes = (
                _read(reading, [it for _, it in batch])
                if not reading.is_expired()
                else [LEASE_EXPIRED] * len(batch)
            )
            for (at, _), code in zip(batch, codes, strict=True):
                worst = min(results[at], code)
                results[at] = worst if worst < 0 else results[at] + code
        return results

    def get_into_ranges(
        self,
        buffer_ptrs: Words,
        all_keys: Sequence[Keys],
        all_dst_offsets: Nested,
        all_src_offsets: Nested,
        all_sizes: Nested,
    ) -> list[list[list[int]]]:
        """Gives the bytes of each fragment, nested as the sizes are: by buffer, then by key."""
        keys: list[Key] = []
        fragments = []
        try:
            for base, *rows in zip(
                buffer_ptrs, all_keys, all_dst_offsets, all_src_offsets, all_sizes, strict=True
            ):
                base = operator.index(base)
                regions = self._joined.buffers.copy().items()
                end = next((at + n for at, n in regions if at <= base < at + n), 2**64 - 1)
                for key, *row in zip(*rows, strict=True):
                    for to, offset, size in zip(*row, strict=True):
                        start = base + operator.index(to)
                        if not base <= start <= end - operator.index(size):
                            # A null pointer fails this fragment alone.
                            start = 0
                        fragments.append(_Fragment(len(keys), offset, start, size))
                    keys.append(key)
            codes = iter(_read(self._joined.store.open(keys), fragments))
        except kvferry.Error as error:
            codes = itertools.repeat(code_of(error))
        except ValueError:
            codes = itertools.repeat(code_of(kvferry.InvalidInputError("the lists do not pair up")))
        return [[[next(codes) for _ in sizes] for sizes in rows] for rows in all_sizes]


def _bytes(key: Key) -> bytes:
    return key.encode() if isinstance(key, str) else key


def _pair_up(*lists: Sequence[object]) -> bool:
    return len({len(each) for each in lists}) == 1


def _read(reading: _native.Reading, fragments: list[_Fragment]) -> list[int]:
    if not fragments:
        return []
    objects, offsets, starts, lens = zip(*fragments, strict=True)
    try:
        return codes_of(reading.read(objects, offsets, starts, lens, is_raw=True))
    except kvferry.Error as error:
        return [code_of(error)] * len(fragments)
