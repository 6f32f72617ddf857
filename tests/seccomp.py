"""Has the kernel refuse system calls, as a container's profile would."""

import ctypes
import errno
import platform
import struct

NUMBERS = {
    "x86_64": {"seccomp": 317, "readv": 310, "writev": 311, "prctl": 157, "memfd_create": 319},
    "aarch64": {"seccomp": 277, "readv": 270, "writev": 271, "prctl": 167, "memfd_create": 279},
}[platform.machine()]


def refuse(name):
    """In all threads, for good. "readv" and "writev" are those of `process_vm_`."""
    load_number, skip_unless, give = 0x20, 0x15, 0x06
    steps = [
        (load_number, 0, 0, 0),
        (skip_unless, 0, 1, NUMBERS[name]),
        (give, 0, 0, 0x0005_0000 | errno.EPERM),
        (give, 0, 0, 0x7FFF_0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    libc, no_new_privileges, filter_all_threads = ctypes.CDLL(None), (38, 1, 0, 0, 0), (1, 1)
    assert libc.prctl(*map(ctypes.c_ulong, no_new_privileges)) == 0
    assert libc.syscall(NUMBERS["seccomp"], *filter_all_threads, program) == 0
