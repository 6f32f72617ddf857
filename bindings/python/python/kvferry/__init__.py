"""Moves and pools the KV cache of an LLM serving cluster. Start with `Engine` or `Store`."""

from . import _native
from ._buffers import address_of
from ._engine import Engine, Notification, Region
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
from ._store import Store
from ._transfer import Transfer

__version__ = _native.VERSION

__all__ = [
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
    "ProtocolError",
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
