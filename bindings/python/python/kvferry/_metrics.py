"""What engines have moved."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from . import _native
from ._transfer import Path


@dataclass(frozen=True, kw_only=True)
class Stats:
    """The payload that an engine has moved since it started."""

    bytes_read: int
    bytes_written: int
    bytes_read_by_peers: int
    bytes_written_by_peers: int


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The transfers to one peer that have ended, of one direction and path.

    `path` is None for those that failed before any bytes arrived. `errors` counts the failed and
    the cancelled, `retries` the slices that were sent again, and `nbytes` the payload of the
    successful. `seconds` is the sum of all latencies, and `latencies` has rising times in seconds,
    each with the number of transfers that took no longer.
    """

    peer: str
    path: Path | None
    direction: Literal["read", "write"]
    transfers: int
    errors: int
    retries: int
    nbytes: int
    seconds: float
    latencies: list[tuple[float, int]]


Record = TypeVar("Record", Stats, Traffic)


def from_values(kind: type[Record], values: Iterable[Any]) -> Record:
    return kind(**{field.name: it for field, it in zip(fields(kind), values, strict=True)})


def prometheus_text() -> str:
    """The metrics of all engines of this process, those under `mooncake` too."""
    return _native.metrics_text()
