"""A real abort: libfabric 1.11.0 ends any process that forks after the library has started.

    scripts/efa-stack -- forkguard run python examples/efa_abort.py

Under MPI, MPI_Init starts libfabric. Here one call does, so that the example needs no package.
"""

import ctypes
import multiprocessing

API_1_5 = (1 << 16) | 5


def start_fabric() -> None:
    fabric = ctypes.CDLL("libfabric.so.1")
    providers = ctypes.c_void_p()
    fabric.fi_getinfo(API_1_5, None, None, ctypes.c_uint64(0), None, ctypes.byref(providers))


def main() -> None:
    start_fabric()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print("total:", sum(pool.map(abs, range(-5, 5))))


if __name__ == "__main__":
    main()
