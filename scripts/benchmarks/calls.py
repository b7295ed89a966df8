"""What --stall-after costs a healthy job: for each call, and at the file server.

Two runs of one job differ by more than a hook costs. So where it can, one job takes both measures,
turn about: it calls through the hook, and then past it.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from typing import Iterator, Sequence

from benchmarks.harness import FORKGUARD, OPEN_MPI, REPOSITORY, Bench, Row, from_pairs

HOROVOD_STACK = [str(REPOSITORY / "scripts/horovod-stack"), "--"]
WATCHED = [FORKGUARD, "run", "-q", "--stall-after", "60", "--"]
TORCHRUN = [
    *("env", "GLOO_SOCKET_IFNAME=lo", "OMP_NUM_THREADS=1", "RES_OPTIONS=attempts:0"),
    "TORCH_CPP_LOG_LEVEL=ERROR",
    *(sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", "--standalone"),
    "--nproc-per-node=2",
]

# The shim rewrites the loaded library's symbols, so the real function is found by its offset.
FROM_C = r"""
    #define _GNU_SOURCE
    #include <dlfcn.h>
    #include <mpi.h>
    #include <stdio.h>
    #include <stdlib.h>

    static double measure(typeof(MPI_Allreduce) *allreduce)
    {
        double given = 1, got;
        MPI_Barrier(MPI_COMM_WORLD);
        const double started = MPI_Wtime();
        for (int i = 0; i < 20000; i++)
            allreduce(&given, &got, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        return (MPI_Wtime() - started) / 20000;
    }

    int main(int argc, char **argv)
    {
        MPI_Init(&argc, &argv);
        int rank;
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        Dl_info library;
        dladdr(MPI_Wtime, &library);
        void *direct = (char *)library.dli_fbase + atol(argv[1]);
        if (direct == MPI_Allreduce)
            abort();
        for (int turn = 0; turn < 200; turn++) {
            const double hooked = measure(MPI_Allreduce), plain = measure(direct);
            if (!rank)
                printf("%s[%g, %g]%s", turn ? "," : "[", hooked, plain, turn == 199 ? "]" : "");
        }
        return MPI_Finalize();
    }
"""

FROM_MPI4PY = """
    import ctypes, json, struct, sys, time
    import numpy
    from mpi4py import MPI

    mpi, library = ctypes.CDLL("libmpi.so.40"), (ctypes.c_void_p * 4)()
    ctypes.CDLL(None).dladdr(mpi.MPI_Wtime, library)
    hooked = ctypes.cast(mpi.MPI_Allreduce, ctypes.c_void_p).value
    direct = library[1] + int(sys.argv[1])
    assert hooked != direct
    world, given, got = MPI.COMM_WORLD, numpy.ones(1), numpy.zeros(1)
    world.Allreduce(given, got)

    memory, slots = open("/proc/self/mem", "r+b", 0), []
    for line in open("/proc/self/maps"):
        if line.rstrip().endswith(MPI.__file__):
            start, end = (int(word, 16) for word in line.split()[0].split("-"))
            words = struct.unpack(f"{(end - start) // 8}Q", ctypes.string_at(start, end - start))
            slots += [start + 8 * at for at, word in enumerate(words) if word == hooked]
    assert slots

    def measure(target):
        for slot in slots:
            memory.seek(slot)
            memory.write(struct.pack("Q", target))
        world.Barrier()
        started = time.perf_counter()
        for _ in range(10000):
            world.Allreduce(given, got)
        return (time.perf_counter() - started) / 10000

    pairs = [(measure(hooked), measure(direct)) for _ in range(200)]
    if world.rank == 0:
        print(json.dumps(pairs))
"""

# A job that follows this defines step(), owners and rank. Hooks in native code stay in both.
WITH_AND_WITHOUT_PYTHON_HOOKS = """
    hooks = [
        (owner, name, value)
        for owner in owners
        for name, value in vars(owner).items()
        if hasattr(value, "__wrapped__")
    ]
    assert hooks

    def measure(is_hooked):
        for owner, name, hook in hooks:
            setattr(owner, name, hook if is_hooked else originals(owner, name, hook))
        started = time.perf_counter()
        for _ in range(steps):
            step()
        return (time.perf_counter() - started) / steps

    pairs = [(measure(True), measure(False)) for _ in range(400)]
    if rank == 0:
        print(json.dumps(pairs[10:]))
"""

FROM_TORCH = """
    import atexit, json, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
    owners, rank, steps, value = [dist.ProcessGroup, dist.Work], dist.get_rank(), 50, torch.zeros(1)

    def originals(owner, name, hook):  # pybind11's functions do not bind by themselves.
        import ctypes
        bind = ctypes.pythonapi.PyInstanceMethod_New
        bind.argtypes, bind.restype = [ctypes.py_object], ctypes.py_object
        return bind(hook.__wrapped__)

    def step():
        dist.all_reduce(value)
"""

HOROVOD_STEP = """
    import json, time, warnings
    warnings.simplefilter("ignore")
    import horovod.torch as hvd, torch

    hvd.init()
    owners, rank, steps = [hvd.mpi_ops.mpi_lib], hvd.rank(), 1
    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())

    def originals(owner, name, hook):
        return hook.__wrapped__

    def step():
        optimizer.zero_grad()
        model(torch.ones(64, 512)).sum().backward()
        optimizer.step()
"""

# DDP's calls are made in C++, so this takes two jobs. Rank 0 runs a step for each byte it reads.
DDP_STEP = """
    import os, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(8)))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer, goes_on = torch.optim.SGD(model.parameters(), lr=1e-6), torch.ones(1)
    while True:
        goes_on[0] = len(os.read(0, 1)) if dist.get_rank() == 0 else 0
        dist.broadcast(goes_on, 0)
        if not goes_on:
            break
        started = time.perf_counter()
        optimizer.zero_grad()
        model(torch.ones(64, 512)).sum().backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(time.perf_counter() - started, flush=True)
    time.sleep(0.1)  # torch aborts at exit if one of gloo's threads still holds a tensor.
    dist.destroy_process_group()
"""

STEADY = """
    import os, time
    from mpi4py import MPI

    for step in range(1300):
        time.sleep(0.01)
        MPI.COMM_WORLD.Barrier()
        if step in (200, 1200) and MPI.COMM_WORLD.rank == 0:
            os.access("the-mark", 0)
"""


def _offset_of_allreduce(bench: Bench) -> str:
    library = bench.output(["mpicc", "-print-file-name=libmpi.so"]).strip()
    symbols = (line.split() for line in bench.output(["nm", "-D", library]).splitlines())
    return next(str(int(words[0], 16)) for words in symbols if words[-1] == "PMPI_Allreduce")


def _ddp_pairs(bench: Bench) -> Iterator[tuple[float, float]]:
    def start(guard: Sequence[str]) -> subprocess.Popen[bytes]:
        command, pipe = [*guard, *TORCHRUN, bench.write("ddp.py", DDP_STEP)], subprocess.PIPE
        return subprocess.Popen(command, bufsize=0, env=bench.plain, stdin=pipe, stdout=pipe)

    def step(job: subprocess.Popen[bytes]) -> float:
        assert job.stdin and job.stdout
        job.stdin.write(b".")
        return float(job.stdout.readline())

    for _ in range(6):  # Each pair of jobs has a bias of its own.
        with start(WATCHED) as watched, start([]) as plain:
            yield from [(step(watched), step(plain)) for _ in range(210)][10:]


def _requests(bench: Bench) -> Row:
    trace, out = bench.directory / "trace", str(bench.directory / "steady")
    strace = ["strace", "-f", "--seccomp-bpf", "-ttt", "-e", "trace=%file", "-o", str(trace)]
    rank = [FORKGUARD, "run", "--out", out, *WATCHED[2:], sys.executable]
    bench.output([*OPEN_MPI, *strace, "mpirun", "-n", "8", *rank, bench.write("steady.py", STEADY)])
    _, between, _ = trace.read_text().split("the-mark")
    times = [float(time) for time in re.findall(r"(?m)^\d+ +([\d.]+) ", between)]
    rate = between.count(out) / (times[-1] - times[0])
    return Row("requests to the records' directory, from 8 ranks", f"{rate:.2f} a second", "", "")


def rows(bench: Bench) -> Iterator[Row]:
    def row(name: str, stack: Sequence[str], *job: str) -> Row:
        return from_pairs(f"{name}, on 2 ranks", json.loads(bench.output([*stack, *WATCHED, *job])))

    offset, mpirun = _offset_of_allreduce(bench), ("mpirun", "-n", "2")
    bench.output(["mpicc", "-O2", bench.write("allreduce.c", FROM_C), "-o", "allreduce"])
    yield row("Allreduce of one number from C", OPEN_MPI, *mpirun, "./allreduce", offset)
    job = bench.write("allreduce.py", FROM_MPI4PY)
    yield row("... from mpi4py", OPEN_MPI, *mpirun, sys.executable, job, offset)
    job = bench.write("all_reduce.py", FROM_TORCH + WITH_AND_WITHOUT_PYTHON_HOOKS)
    yield row("... from torch, with gloo", [], *TORCHRUN, job)
    yield from_pairs("a DDP step with 16 tensors, on 2 ranks", list(_ddp_pairs(bench)))
    job = bench.write("step.py", HOROVOD_STEP + WITH_AND_WITHOUT_PYTHON_HOOKS)
    yield row("a Horovod step with 16 tensors", HOROVOD_STACK, "mpiexec", "-n", "2", "python", job)
    yield _requests(bench)
