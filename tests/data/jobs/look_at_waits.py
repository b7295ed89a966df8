"""look_at_waits LIBRARY PROGRAM...: prints thread dumps of our threads, and of each program."""

import ctypes
import json
import os
import select
import subprocess
import sys
import threading
import time

FUTEX, FUTEX_WAIT_PRIVATE = 98, 128  # on aarch64


def dump_with(waits, pid=0, running=None):
    text = ctypes.create_string_buffer(96 * 1024)
    deadline = time.monotonic() + 60
    while True:
        ctypes.CDLL(None).forkguard_dump_threads(pid, text, ctypes.c_size_t(len(text)))
        threads = json.loads(text.value)["threads"]
        kinds = sorted(t["wait"]["kind"] for t in threads if t["wait"] and t["native_stack"])
        if kinds == waits and (not running or f'"{running}"'.encode() in text.value):
            return threads
        assert time.monotonic() < deadline, threads
        time.sleep(0.1)


def nap():
    time.sleep(500)  # blame


seen = {}
for program in sys.argv[2:]:
    child = subprocess.Popen([program])
    seen[os.path.basename(program)] = dump_with(["lock", "other"], child.pid)

empty, word, library = os.pipe()[0], ctypes.c_int(), ctypes.CDLL(sys.argv[1])
for target, *arguments in [
    (nap,),
    (os.read, empty, 1),
    (select.select, [empty], [], [], 500),
    (child.wait,),
    (library.in_handler,),
    (library.spin,),
    # syscall() has no frame: its return address is in a register that /proc does not show.
    (ctypes.CDLL(None).syscall, FUTEX, ctypes.byref(word), FUTEX_WAIT_PRIVATE, 0, None),
]:
    threading.Thread(target=target, args=arguments, daemon=True).start()
seen["python"] = dump_with(["child", "lock", "other", "poll", "read", "sleep"], running="spin")
print(json.dumps(seen), flush=True)
os._exit(0)
