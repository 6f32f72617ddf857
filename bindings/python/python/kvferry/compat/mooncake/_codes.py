"""Mooncake reports failures as numbers. The cause goes to the log."""

import time
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import ParamSpec, TypeVar

import kvferry
from kvferry import _native

FAILURE = -1
NOT_REGISTERED = -3
OVERLAP = -7
DNS = -101
SOCKET = -102
HANDSHAKE_REFUSED = -104
METADATA = -200

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Code = TypeVar("Code")


def on_error(
    default: Code, *special: tuple[type[kvferry.Error], Code]
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result | Code]]:
    """Makes a method return the code of the first class that its error has, or `default`."""

    def decorate(method: Callable[Arguments, Result]) -> Callable[Arguments, Result | Code]:
        @wraps(method)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | Code:
            try:
                return method(*args, **kwargs)
            except kvferry.Error as error:
                report(error)
                return next((code for kind, code in special if isinstance(error, kind)), default)

        return call

    return decorate


def report(error: kvferry.Error) -> None:
    """Logs `error`. An outage fails every call, so each of its messages is logged once a second."""
    if isinstance(error, kvferry.UnreachableError | kvferry.TimedOutError):
        _log_once(str(error), int(time.monotonic()))
    else:
        _native.log_error(str(error))


@lru_cache(maxsize=16)
def _log_once(message: str, _second: int) -> None:
    _native.log_error(message)
