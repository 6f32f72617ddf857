"""Moves KV cache between the processes of an LLM serving cluster. Start with `Engine`."""

from . import _native
from ._buffers import address_of
from ._engine import Engine, Notification, Region, Stats
from ._errors import (
    CancelledError,
    ClosedError,
    DeniedError,
    Error,
    ExhaustedError,
    InvalidInputError,
    NotRegisteredError,
    OverlapError,
    ProtocolError,
    RefusedError,
    ServiceError,
    TimedOutError,
    UnknownHostError,
    UnlistedError,
    UnreachableError,
    UnsupportedError,
)
from ._transfer import Transfer

__version__ = _native.VERSION

__all__ = [
    "CancelledError",
    "ClosedError",
    "DeniedError",
    "Engine",
    "Error",
    "ExhaustedError",
    "InvalidInputError",
    "NotRegisteredError",
    "Notification",
    "OverlapError",
    "ProtocolError",
    "RefusedError",
    "Region",
    "ServiceError",
    "Stats",
    "TimedOutError",
    "Transfer",
    "UnknownHostError",
    "UnlistedError",
    "UnreachableError",
    "UnsupportedError",
    "address_of",
]
