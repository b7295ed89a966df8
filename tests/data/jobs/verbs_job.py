"""Registers memory through pyverbs or libibverbs, then does what its first argument names."""

import ctypes
import faulthandler
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys

MAP_HUGETLB = 0x40000
SIZE = 2 << 20


def register(flags=0, *, ask_for_fork_support=False):
    verbs = ctypes.CDLL("libibverbs.so.1")
    pointer = ctypes.c_void_p
    if ask_for_fork_support:
        verbs.ibv_fork_init()
    verbs.ibv_get_device_list.restype = ctypes.POINTER(pointer)
    verbs.ibv_open_device.restype = verbs.ibv_alloc_pd.restype = verbs.ibv_reg_mr.restype = pointer
    context = verbs.ibv_open_device(pointer(verbs.ibv_get_device_list(None)[0]))
    domain = pointer(verbs.ibv_alloc_pd(pointer(context)))
    register.buffer = mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | flags)
    address = ctypes.addressof(ctypes.c_char.from_buffer(register.buffer))
    region = pointer(verbs.ibv_reg_mr(domain, pointer(address), ctypes.c_size_t(SIZE), 1))
    assert region
    return address, lambda: verbs.ibv_dereg_mr(region)


def in_worker(target, *arguments):
    worker = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    worker.start()  # blame
    worker.join()
    print("worker:", worker.exitcode)


def read_with_own_handler(address):
    assert signal.getsignal(signal.SIGSEGV) == signal.SIG_DFL
    faulthandler.enable()
    ctypes.string_at(address, 1)


def read_with_exiting_handler(address):
    libc = ctypes.CDLL(None)
    assert libc.signal(signal.SIGSEGV, libc._exit) == 0, "the job sees no handler of ours"
    ctypes.string_at(address, 1)


def pyverbs():
    from pyverbs.device import Context
    from pyverbs.mr import MR
    from pyverbs.pd import PD

    region = MR(PD(Context(name="rxe0")), SIZE, 1)
    in_worker(read_with_own_handler, region.buf)
    in_worker(read_with_exiting_handler, region.buf)
    in_worker(len, "")


def unrelated_crashes():
    register(ask_for_fork_support=True)
    in_worker(read_with_own_handler, 8)
    in_worker(signal.raise_signal, signal.SIGSEGV)


def late_install():
    address, deregister = register()
    import forkguard

    forkguard.install()
    print(forkguard.check().verdict)
    in_worker(ctypes.string_at, address, 1)
    deregister()
    print(forkguard.check().verdict)


def missing_environment():
    """The child forks in turn, though a variable lies on a page that it lacks."""
    libc = ctypes.CDLL(None)
    address = register()[0]
    ctypes.memmove(address, b"RANK=1\0", 7)
    libc.putenv(ctypes.c_void_p(address))
    in_worker(lambda: os.fork() and os.wait())


def huge_pages():
    register(MAP_HUGETLB)
    print(subprocess.check_output(["echo", "tool ran"], text=True), end="")
    try:
        in_worker(len, "")
    except (OSError, RuntimeError) as error:
        print(type(error).__name__)


def overcommit():
    with open("/proc/meminfo") as file:
        sizes = {line.split(":")[0]: int(line.split()[1]) << 10 for line in file}
    held = mmap.mmap(-1, (sizes["CommitLimit"] - sizes["Committed_AS"]) * 2 // 3, mmap.MAP_PRIVATE)
    with held:
        in_worker(len, "")


def tear_down_in_child():
    """As a library's destructor does when a child calls exit."""
    deregister = register()[1]
    in_worker(deregister)
    print("still registered:", deregister() == 0)


def old_libfabric():
    providers = ctypes.byref(ctypes.c_void_p())
    fabric = ctypes.CDLL("libfabric.so.1")
    fabric.fi_getinfo(0x10005, None, None, ctypes.c_uint64(0), None, providers)
    tear_down_in_child()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
