"""Connects NCCL's own InfiniBand transport to itself, which needs no GPU, and then forks.

The arguments are libnccl, the offset of its hidden ncclNetIb, and what else to register: nothing,
a small buffer through "nccl", or one through "verbs".
"""

import ctypes
import mmap
import os
import sys

import verbs_job

path, offset, extra = sys.argv[1:]
ctypes.CDLL(path)
with open("/proc/self/maps") as maps:
    base = min(int(line.split("-")[0], 16) for line in maps if "libnccl" in line)

pointer = ctypes.c_void_p
MEMBERS = ["name", "init", "devices", "getProperties", "listen", "connect", "accept", "regMr"]
table = (pointer * len(MEMBERS)).from_address(base + int(offset, 16))


def call(name, *arguments):
    assert ctypes.CFUNCTYPE(ctypes.c_int)(table[MEMBERS.index(name)])(*arguments) == 0, name


handle = ctypes.create_string_buffer(128)
listener, sender, receiver = pointer(), pointer(), pointer()
call("init", None)
call("listen", 0, handle, ctypes.byref(listener))
while not (sender and receiver):
    if not sender:
        call("connect", 0, handle, ctypes.byref(sender))
    if not receiver:
        call("accept", listener, ctypes.byref(receiver))

page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
address = ctypes.addressof(ctypes.c_char.from_buffer(page))
if extra == "nccl":
    call("regMr", sender, pointer(address + 64), 256, 1, ctypes.byref(pointer()))
elif extra == "verbs":
    address = verbs_job.register()[0]
verbs_job.in_worker(ctypes.string_at, address, 1)
os._exit(0)
