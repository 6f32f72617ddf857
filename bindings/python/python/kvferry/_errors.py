"""The exceptions. Each message names the operation, the peer, the cause and any remedy."""


class Error(Exception):
    """The base of all of kvferry's exceptions."""


class InvalidInputError(Error, ValueError):
    """An argument or a setting is wrong."""


class OverlapError(InvalidInputError):
    """The memory overlaps a registered region."""


class NotRegisteredError(InvalidInputError):
    """No registered region starts at the address."""


class UnreachableError(Error, ConnectionError):
    """The peer or the master cannot be reached, or went away. The next call tries afresh."""


class UnknownHostError(UnreachableError):
    """The peer's host name does not resolve."""


class UnlistedError(UnreachableError):
    """The metadata service does not know the peer's name."""


class ServiceError(UnreachableError):
    """The metadata service cannot be reached, or turns us down."""


class DeniedError(Error):
    """One end does not admit the other: see `KVFERRY_TOKEN` and `KVFERRY_TRUSTED_NETWORKS`."""


class RefusedError(Error):
    """The peer turned the request down, as for a range that it has not registered."""


class ProtocolError(Error):
    """The peer's answer makes no sense."""


class TimedOutError(Error, TimeoutError):
    """The deadline passed."""


class CancelledError(Error):
    """The transfer was cancelled, or the engine was closed under it."""


class ExhaustedError(Error):
    """A limit of the engine or of the system is reached."""


class UnsupportedError(Error):
    """This build lacks what the call or the peer needs."""


class DeviceError(Error):
    """A copy failed in a GPU or an NPU, at either end."""


class ClosedError(Error):
    """The engine or the store is closed, or belongs to the parent of this forked process."""


class NoSpaceError(ExhaustedError):
    """No segment has room for the object, and nothing can be evicted to make it."""


class UnfinishedError(Error):
    """The key's object is still being written."""


class LeasedError(Error):
    """The object is promised to a caller that looked it up."""


class TransferError(Error):
    """An object's bytes could not be moved to or from their holder."""


class LeaseExpiredError(TransferError):
    """A read outlasted its lease, and was cut off."""
