"""A second process with an engine, from whichever `mooncake` package its interpreter has.

It runs each line of its input, a JSON string of Python code, and answers with `result`.
"""

import ctypes
import json
import mmap
import os
import sys

from mooncake.engine import TransferEngine

host, metadata, protocol, devices, memory_fd, reply_fd = *sys.argv[1:5], *map(int, sys.argv[5:])
memory = mmap.mmap(memory_fd, 0)
base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
engine = TransferEngine()
user = os.geteuid()
os.seteuid(int(os.environ.get("PEER_LISTENS_AS", user)))
assert engine.initialize(host, metadata, protocol, devices) == 0
os.seteuid(user)
assert engine.register_memory(base, len(memory)) == 0

with os.fdopen(reply_fd, "w") as replies:
    for line in sys.stdin:
        result = None
        exec(json.loads(line))
        print(json.dumps(result), file=replies, flush=True)
