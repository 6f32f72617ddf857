"""Loads kvferry's `mooncake` where Python reads no `.pth` file, as after `pip install --target`."""

import sys
from importlib.util import module_from_spec

from _kvferry_finder import spec

_spec = spec()
assert _spec and _spec.loader
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
