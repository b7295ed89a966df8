"""seccomp_filter.py ACTION NUMBERS [COMMAND...]: forbids those system calls, in every thread."""

import ctypes
import os
import struct
import sys

ACTIONS = {"kill": 0x80000000, "kill-thread": 0, "trap": 0x30000, "errno": 0x50001}
LOAD_NUMBER, SKIP_UNLESS, RETURN, ALLOW = 0x20, 0x15, 0x06, 0x7FFF0000
NO_NEW_PRIVILEGES, SET_FILTER, ALL_THREADS = 38, 1, 1


def forbid(action, numbers):
    rules = [(LOAD_NUMBER, 0, 0, 0)]
    for number in map(int, numbers.split(",")):
        rules += [(SKIP_UNLESS, 0, 1, number), (RETURN, 0, 0, ACTIONS[action])]
    rules.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    libc, word = ctypes.CDLL(None), ctypes.c_ulong
    assert libc.prctl(NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0)) == 0
    seccomp = {"x86_64": 317, "aarch64": 277}[os.uname().machine]
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    assert libc.syscall(word(seccomp), word(SET_FILTER), word(ALL_THREADS), program) == 0


if __name__ == "__main__":
    forbid(*sys.argv[1:3])
    os.execv(sys.argv[3], sys.argv[3:])
