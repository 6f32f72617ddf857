"""The calls that read parts of objects."""

import operator
from collections.abc import Sequence
from typing import Any

import kvferry
from kvferry import _native

from ._codes import INVALID, LEASE_EXPIRED, code_of, codes_of, log_first_error
from ._fragments import Fragment, bytes_of, move_ranges, pair_up
from ._puts import Key, Keys, Words
from ._session import Session

Nested = Sequence[Sequence[Words]]

_UNPAIRED = kvferry.InvalidInputError("the lists of get_into_ranges do not pair up")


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
            {bytes_of(key): (reading, at) for at, key in enumerate(keys) if not codes[at]}
        )
        return codes

    def batch_get_session_end(self, keys: Keys) -> int:
        for key in keys:
            self._sessions.pop(bytes_of(key), None)
        return 0

    def batch_get_into_multi_buffer_ranges(
        self,
        keys: Keys,
        all_buffer_ptrs: Sequence[Words],
        all_sizes: Sequence[Words],
        all_src_offsets: Sequence[Words],
    ) -> list[int]:
        """Gives the bytes that were read of each key, which needs a session."""
        return move_ranges(
            self._sessions, _read_in_session, keys, all_src_offsets, all_buffer_ptrs, all_sizes
        )

    def get_into_ranges(
        self,
        buffer_ptrs: Words,
        all_keys: Sequence[Keys],
        all_dst_offsets: Nested,
        all_src_offsets: Nested,
        all_sizes: Nested,
    ) -> list[list[list[int]]]:
        """Gives the bytes of each fragment, nested as the offsets are: by buffer, then by key."""
        results = _all_invalid(len(buffer_ptrs), all_keys, all_dst_offsets)
        if not pair_up(buffer_ptrs, all_keys, all_dst_offsets, all_src_offsets, all_sizes):
            log_first_error([_UNPAIRED])
            return results
        keys: list[Key] = []
        fragments = []
        # Each fragment's place in the results, which stay invalid where lists do not pair up.
        places = []
        regions = self._membership.buffers.copy().items() if self._membership else []
        for base, codes, *rows in zip(
            map(operator.index, buffer_ptrs),
            results,
            all_keys,
            all_dst_offsets,
            all_src_offsets,
            all_sizes,
            strict=True,
        ):
            end = next((at + n for at, n in regions if at <= base < at + n), 2**64 - 1)
            for of_key, key, *row in zip(codes, *rows, strict=True) if pair_up(*rows) else []:
                for at, (to, offset, size) in enumerate(
                    zip(*row, strict=True) if pair_up(*row) else []
                ):
                    start = base + operator.index(to)
                    if not base <= start <= end - operator.index(size):
                        # A null pointer fails this fragment alone.
                        start = 0
                    fragments.append(Fragment(len(keys), offset, start, size))
                    places.append((of_key, at))
                keys.append(key)
        try:
            outcomes = _read(self._joined.store.open(keys), fragments)
        except kvferry.Error as error:
            outcomes = [code_of(error)] * len(fragments)
        for (of_key, at), code in zip(places, outcomes, strict=True):
            of_key[at] = code
        return results


def _all_invalid(
    count: int, all_keys: Sequence[Keys], all_offsets: Nested
) -> list[list[list[int]]]:
    """Mooncake's shape of a failure, which has a code even where a list is empty or absent."""

    def item(items: Sequence[Any], at: int) -> Any:
        return items[at] if at < len(items) else []

    return [
        [
            [INVALID] * max(1, len(item(item(all_offsets, buffer), key)))
            for key in range(max(1, len(item(all_keys, buffer))))
        ]
        for buffer in range(count)
    ]


def _read_in_session(reading: _native.Reading, fragments: list[Fragment]) -> list[int]:
    return [LEASE_EXPIRED] * len(fragments) if reading.is_expired() else _read(reading, fragments)


def _read(reading: _native.Reading, fragments: list[Fragment]) -> list[int]:
    if not fragments:
        return []
    objects, offsets, starts, lens = zip(*fragments, strict=True)
    try:
        return codes_of(reading.read(objects, offsets, starts, lens, is_raw=True))
    except kvferry.Error as error:
        return [code_of(error)] * len(fragments)
