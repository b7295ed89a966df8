"""Takes the steps that its arguments name, on the libraries of native/simulated_rdma.c.

A library's name registers whole pages through it. NAME:shared registers a part of the page that
the child reads, and NAME:ask only calls ibv_fork_init.
"""

import ctypes
import mmap
import os
import sys
import threading

import forkguard

PAGE = mmap.PAGESIZE
memory = mmap.mmap(-1, 4096 * PAGE, mmap.MAP_PRIVATE)
shared_page = ctypes.addressof(ctypes.c_char.from_buffer(memory))
free_pages = iter(range(shared_page + 2 * PAGE, shared_page + len(memory), 2 * PAGE))


def span(start, size):
    return ctypes.c_void_p(start), ctypes.c_size_t(size)


def fork():
    verdict = forkguard.check().verdict
    try:
        child = os.fork()  # blame
    except forkguard.UnsafeForkError:
        print(verdict, "refused")
        return
    if child == 0:
        os._exit(memory[0])
    print(verdict, "died" if os.waitpid(child, 0)[1] else "ran")


def go_on_in_child():
    with forkguard.allow():
        if os.fork():
            os._exit(bool(os.wait()[1]))


STEPS = {
    "fork": fork,
    "child": go_on_in_child,
    "install": lambda: forkguard.install(mode="raise", out="records"),
    "deregister": lambda: ctypes.CDLL("libibverbs.so.1").ibv_dereg_mr(*span(shared_page, 256)),
    "thread": lambda: threading.Thread(target=threading.Event().wait, daemon=True).start(),
    "own-mark": lambda: memory.madvise(mmap.MADV_DONTFORK, PAGE, PAGE),
}

for step in sys.argv[1:]:
    if step in STEPS:
        STEPS[step]()
        continue
    name, _, how = step.partition(":")
    library = ctypes.CDLL(name)
    if how == "ask":
        library.ask()
    elif how == "shared":
        library.use(*span(shared_page + 64, 256))
    elif how == "open":
        library.use(*span(0, 0))
    elif how != "load":
        for _ in range(int(how or 1)):
            library.use(*span(next(free_pages), PAGE))
