"""The store's failures as Mooncake's numbers. The cause of an unusual one goes to the log."""

from collections.abc import Sequence

import kvferry

from .._codes import FAILURE, report

INVALID = -600
NOT_FOUND = -704
EXISTS = -705
LEASE_EXPIRED = -707

_USUAL = kvferry.UnfinishedError, kvferry.LeasedError
_CODES: list[tuple[type[kvferry.Error], int]] = [
    (kvferry.UnfinishedError, -703),
    (kvferry.LeasedError, -706),
    (kvferry.NoSpaceError, -200),
    (kvferry.InvalidInputError, INVALID),
    (kvferry.ClosedError, INVALID),
    (kvferry.LeaseExpiredError, LEASE_EXPIRED),
    (kvferry.TransferError, -800),
    (kvferry.TimedOutError, -901),
    (kvferry.UnreachableError, -900),
    (kvferry.DeniedError, -900),
    (kvferry.ProtocolError, -900),
]


def code_of(error: kvferry.Error) -> int:
    return codes_of([error])[0]


def codes_of(outcomes: Sequence[int | kvferry.Error | None]) -> list[int]:
    log_first_error(outcomes)
    return [each if isinstance(each, int) else _look_up(each) for each in outcomes]


def log_first_error(outcomes: Sequence[object]) -> None:
    for each in outcomes:
        if isinstance(each, kvferry.Error) and not isinstance(each, _USUAL):
            return report(each)


def _look_up(error: kvferry.Error | None) -> int:
    if error is None:
        return NOT_FOUND
    return next((code for kind, code in _CODES if isinstance(error, kind)), FAILURE)
