"""Moves and pools the KV cache of an LLM serving cluster. Start with `Engine` or `Store`."""

from . import _native
from ._buffers import address_of
from ._cache import Cache
from ._engine import Engine, Notification
from ._errors import (
    CancelledError,
    ClosedError,
    DeniedError,
    DeviceError,
    Error,
    ExhaustedError,
    InvalidInputError,
    LeasedError,
    LeaseExpiredError,
    NoSpaceError,
    NotRegisteredError,
    OverlapError,
    ProtocolError,
    RefusedError,
    ServiceError,
    TimedOutError,
    TransferError,
    UnfinishedError,
    UnknownHostError,
    UnlistedError,
    UnreachableError,
    UnsupportedError,
)
from ._master import Master
from ._metrics import Stats, Traffic, prometheus_text
from ._native import CacheLayout
from ._region import Region
from ._store import PutResults, Store
from ._transfer import PreparedTransfer, Transfer

__version__ = _native.VERSION

__all__ = [
    "Cache",
    "CacheLayout",
    "CancelledError",
    "ClosedError",
    "DeniedError",
    "DeviceError",
    "Engine",
    "Error",
    "ExhaustedError",
    "InvalidInputError",
    "LeaseExpiredError",
    "LeasedError",
    "Master",
    "NoSpaceError",
    "NotRegisteredError",
    "Notification",
    "OverlapError",
    "PreparedTransfer",
    "ProtocolError",
    "PutResults",
    "RefusedError",
    "Region",
    "ServiceError",
    "Stats",
    "Store",
    "TimedOutError",
    "Traffic",
    "Transfer",
    "TransferError",
    "UnfinishedError",
    "UnknownHostError",
    "UnlistedError",
    "UnreachableError",
    "UnsupportedError",
    "address_of",
    "prometheus_text",
]
