"""Mooncake's Python API, served by kvferry."""

import os as _os
from importlib.machinery import EXTENSION_SUFFIXES as _SUFFIXES

from kvferry._native import log_error as _log_error

# Python prefers a compiled module to the source file of the same name.
if any(_os.path.exists(f"{__path__[0]}/engine{suffix}") for suffix in _SUFFIXES):
    _log_error(
        "Mooncake's own wheel is installed too, and its engine will run in place of kvferry's; "
        "uninstall both, then install kvferry again"
    )
