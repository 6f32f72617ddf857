"""The calls that store an object in parts."""

from collections import defaultdict
from collections.abc import Sequence

import kvferry
from kvferry import _native

from .._codes import on_error
from ._codes import EXISTS, INVALID, code_of, codes_of
from ._config import ReplicateConfig, options_of
from ._fragments import Fragment, bytes_of, move_ranges
from ._puts import PLAIN, Keys, Words
from ._session import Session


class PutSessions(Session):
    """A put session belongs to one key, and any thread may go on with it."""

    def __init__(self) -> None:
        super().__init__()
        self._put_sessions: dict[bytes, tuple[_native.Writing, int]] = {}

    def close(self) -> int:
        self._put_sessions.clear()
        return super().close()

    def batch_put_session_start(
        self, keys: Keys, sizes: Words, config: ReplicateConfig = PLAIN
    ) -> list[int]:
        """Reserves space. The objects are invisible until their sessions end."""
        # Sessions that are never ended must not each keep a connection, nor their keys.
        for name, (old, _) in self._put_sessions.copy().items():
            if old.is_expired():
                self._put_sessions.pop(name, None)
        try:
            options = options_of(config, replaces=False, may_prefer_node=True)
            writing = self._joined.store.reserve(keys, sizes, options, config.group_ids)
        except kvferry.Error as error:
            return [code_of(error)] * len(keys)
        codes, spare = codes_of(writing.outcomes()), []
        for at, name in enumerate(map(bytes_of, keys)):
            session = writing, at
            if codes[at] > 0 and self._put_sessions.setdefault(name, session) is session:
                codes[at] = 0
            elif codes[at] > 0:
                # The key has a session already, which goes on.
                spare.append(at)
                codes[at] = INVALID
            elif codes[at] == 0:
                codes[at] = INVALID if name in self._put_sessions else EXISTS
        on_error(None)(writing.end)(spare, False)
        return codes

    def batch_put_from_multi_buffer_ranges(
        self,
        keys: Keys,
        all_buffer_ptrs: Sequence[Words],
        all_sizes: Sequence[Words],
        all_dst_offsets: Sequence[Words],
    ) -> list[int]:
        """Gives the bytes that were written of each key, which needs a session."""
        return move_ranges(
            self._put_sessions, _write, keys, all_dst_offsets, all_buffer_ptrs, all_sizes
        )

    def batch_put_session_end(self, keys: Keys) -> list[int]:
        """Makes the objects readable. What was never written of them is zeros."""
        return self._end(keys, commits=True)

    def batch_put_session_revoke(self, keys: Keys) -> list[int]:
        return self._end(keys, commits=False)

    def _end(self, keys: Keys, commits: bool) -> list[int]:
        results = [INVALID] * len(keys)
        batches: defaultdict[_native.Writing, dict[int, int]] = defaultdict(dict)
        for at, key in enumerate(keys):
            if session := self._put_sessions.pop(bytes_of(key), None):
                batches[session[0]][at] = session[1]
        for writing, batch in batches.items():
            try:
                codes = codes_of(writing.end(list(batch.values()), commits))
            except kvferry.Error as error:
                # A revoke moves no bytes, so this error means that the master has given it up.
                is_forgotten = isinstance(error, kvferry.TransferError) and not commits
                codes = [0 if is_forgotten else code_of(error)] * len(batch)
            for at, code in zip(batch, codes, strict=True):
                results[at] = code
        return results


def _write(writing: _native.Writing, fragments: list[Fragment]) -> list[int]:
    try:
        return codes_of(writing.write(*zip(*fragments, strict=True)))
    except kvferry.Error as error:
        return [code_of(error)] * len(fragments)
