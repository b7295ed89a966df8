"""Ways for a rank to keep the others waiting. Usage: stalls.py FRAMEWORK WAY

A comment names the line that each way should be blamed on.
"""

import ctypes
import hashlib
import multiprocessing
import os
import signal
import sys
import threading
import time

import stall_limit

framework, way = sys.argv[1:]

if framework == "mpi":
    import numpy
    from mpi4py import MPI

    rank, world = MPI.COMM_WORLD.rank, MPI.COMM_WORLD
    other_group = world.Dup()

    def reduce(group=world):
        group.Allreduce(MPI.IN_PLACE, numpy.ones(2))  # mpi reduces

    def other_collective():
        world.Barrier()  # mpi differs

elif framework == "torch":
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, other_group = dist.get_rank(), dist.new_group()

    def reduce(group=None):
        dist.all_reduce(torch.ones(2), group=group)  # torch reduces

    def other_collective():
        dist.barrier()  # torch differs

else:
    import horovod.torch as hvd
    import torch

    hvd.init()
    rank = hvd.rank()

    def reduce():
        hvd.allreduce(torch.ones(2), name="loss")  # horovod reduces

    def other_collective():
        hvd.allgather(torch.ones(2), name="sizes")  # horovod differs


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def compute(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        hashlib.sha256(bytes(1000)).digest()


def blocked():
    threading.Event().wait()  # blocked here


def killed_worker():
    with multiprocessing.get_context("fork").Pool(1) as pool:  # pool made
        pool.map(die, [0])  # killed_worker here


def spin():
    libc, lock = ctypes.PyDLL(None), ctypes.c_int()
    libc.pthread_spin_init(ctypes.byref(lock), 0)
    libc.pthread_spin_lock(ctypes.byref(lock))
    libc.pthread_spin_lock(ctypes.byref(lock))  # spin here


def checkpoint():
    compute(6)


def nap():
    time.sleep(6)  # nap here


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)  # stopped here


def vanish():
    os.kill(os.getpid(), signal.SIGKILL)


def raises():
    raise KeyError("label")  # raises here


def other_communicator():
    reduce(other_group)


def receive():
    world.recv(source=0)  # receive here


for step in range(4):
    if step == 2:
        stall_limit.apply()
    if step == 2 and way == "all_compute":
        compute(4)
    elif step == 2 and rank == int(os.environ.get("CULPRIT", 1)):
        if way == "early":
            break
        globals()[way]()
    reduce()
else:
    stall_limit.lift()
print("finished")
