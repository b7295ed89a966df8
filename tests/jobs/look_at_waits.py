"""look_at_waits LIBRARY PROGRAM...: prints portraits of blocked threads, ours and each program's."""

import ctypes
import json
import os
import select
import subprocess
import sys
import threading
import time


def portrait_with(waits, pid=0):
    text = ctypes.create_string_buffer(96 * 1024)
    deadline = time.monotonic() + 20
    while True:
        ctypes.CDLL(None).forkguard_portrait(pid, text, ctypes.c_size_t(len(text)))
        threads = json.loads(text.value)["threads"]
        if sorted(t["wait"]["kind"] for t in threads if t["wait"] and t["native_stack"]) == waits:
            return threads
        assert time.monotonic() < deadline, threads
        time.sleep(0.1)


def nap():
    time.sleep(500)  # blame


seen = {}
for program in sys.argv[2:]:
    child = subprocess.Popen([program])
    seen[os.path.basename(program)] = portrait_with(["lock", "other"], child.pid)

empty = os.pipe()[0]
for target, *arguments in [
    (nap,),
    (os.read, empty, 1),
    (select.select, [empty], [], [], 500),
    (child.wait,),
    (ctypes.CDLL(sys.argv[1]).in_handler,),
]:
    threading.Thread(target=target, args=arguments, daemon=True).start()
seen["python"] = portrait_with(["child", "other", "poll", "read", "sleep"])
print(json.dumps(seen), flush=True)
os._exit(0)
