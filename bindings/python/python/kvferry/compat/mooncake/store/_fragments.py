"""What get sessions and put sessions share: moving ranges of the objects that they have open."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from ._codes import INVALID
from ._puts import Key, Keys, Word, Words

Handle = TypeVar("Handle")


class Fragment(NamedTuple):
    position: int
    offset: Word
    start: Word
    size: Word


def move_ranges(
    sessions: Mapping[bytes, tuple[Handle, int]],
    move: Callable[[Handle, list[Fragment]], list[int]],
    keys: Keys,
    *columns: Sequence[Words],
) -> list[int]:
    """The columns are each key's offsets, starts and sizes. Gives each key's bytes, or a code."""
    results = [INVALID] * len(keys)
    if not pair_up(keys, *columns):
        return results
    batches: defaultdict[Handle, list[tuple[int, Fragment]]] = defaultdict(list)
    for at, row in enumerate(zip(*columns, strict=True)):
        if (session := sessions.get(bytes_of(keys[at]))) and pair_up(*row):
            results[at], (handle, position) = 0, session
            batches[handle] += [(at, Fragment(position, *it)) for it in zip(*row, strict=True)]
    for handle, batch in batches.items():
        codes = move(handle, [it for _, it in batch]) if batch else []
        for (at, _), code in zip(batch, codes, strict=True):
            worst = min(results[at], code)
            results[at] = worst if worst < 0 else results[at] + code
    return results


def bytes_of(key: Key) -> bytes:
    return key.encode() if isinstance(key, str) else key


def pair_up(*lists: Sequence[object]) -> bool:
    return len({len(each) for each in lists}) == 1
