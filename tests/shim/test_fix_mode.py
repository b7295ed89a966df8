"""--mode fix: the unchanged job finishes, or is refused when no cure is right."""

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    IMPORTABLE,
    JOBS,
    LIBRARY_TEXT,
    PYTHON,
    place,
    python,
    where,
)

MPIRUN = ["mpirun", "-n", "2"]

# A host with an RDMA device and, as this kernel has no RDMA, no copy-on-fork.
PRETEND_DEVICE = (
    "mkdir -p dev; mount --rbind /dev dev; mount -t tmpfs dev /dev; mkdir /dev/infiniband /dev/shm;"
    'touch /dev/infiniband/uverbs0; ln -s "$PWD/dev/null" "$PWD/dev/urandom" /dev/'
)


@pytest.mark.parametrize(
    ("name", "version", "action", "count"),
    [
        ("loader_job.py", "3.11", "skipped", 4),
        ("pool_job.py", "3.11", "skipped", 4),
        ("bare_fork_job.py", "3.11", "skipped", 2),
        ("subprocess_job.py", "3.9", "spawned", 1),
    ],
)
@pytest.mark.mpi
@pytest.mark.pythons
@pytest.mark.torch
def test_the_job_gives_the_output_of_the_healthy_run(sandbox, efa, name, version, action, count):
    command = [*MPIRUN, python(version), JOBS / name]
    healthy = sandbox.run(*command, env=HEALTHY_MPI)
    assert healthy.returncode == 0
    assert LIBRARY_TEXT in sandbox.run(*efa, *command).stderr

    result = sandbox.guard(*command, mode="fix", stack=efa)
    assert (result.returncode, sorted(result.stdout)) == (0, sorted(healthy.stdout))
    finding = sandbox.finding()
    assert (where(finding), finding["action"], finding["count"]) == (
        place(JOBS / name),
        action,
        count,
    )
    lines = [line for line in result.stderr.splitlines() if line.startswith("forkguard[")]
    assert len(lines) == len(finding["ranks"]), "one line a rank"

    report = sandbox.run(FORKGUARD, "report", sandbox.out)
    assert report.returncode == 0
    assert "for good " in report.stdout
    assert "--mode" not in report.stdout


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.mpi
def test_install_cures_the_job_too(sandbox, efa, is_late):
    install = "import forkguard; forkguard.install(mode='fix')\n"
    first = "from mpi4py import MPI\n" if is_late else ""
    job = sandbox.write("job.py", first + install + (JOBS / "pool_job.py").read_text())
    result = sandbox.run(*efa, *MPIRUN, PYTHON, job)
    assert (result.returncode, result.stdout) == (0, "total 29700\n")
    assert result.stderr.count("skipped libfabric's aborting handler") == 2


def test_every_other_handler_still_runs(sandbox, fake_libfabric):
    job = sandbox.script("""
        start_fabric(sys.argv[1]).arm_harmless_handler()
        for _ in range(40):  # 1.11.2 to 1.12.1 register theirs again and again.
            start_fabric(sys.argv[1])
        os.register_at_fork(after_in_parent=lambda: print("Python's ran"))
        reap(os.fork())
    """)
    result = sandbox.guard(PYTHON, job, fake_libfabric("1.18.0"), mode="fix")
    assert (result.returncode, result.stdout) == (0, "harmless handler ran\nPython's ran\n")


def test_native_forks_are_cured_too(sandbox, efa, forker):
    job = sandbox.script("""
        start_fabric()
        forker = ctypes.CDLL(sys.argv[1])
        print(forker.by_forkpty(), forker.by_signal_handler(), forker.by_libc_internals())
    """)
    assert sandbox.guard(PYTHON, job, forker, mode="fix", stack=efa).stdout == "0 0 0\n"


@pytest.mark.mpi
def test_sigterm_ends_a_worker_although_libfabric_swallows_it(sandbox, efa):
    job = sandbox.script("""
        import time
        from mpi4py import MPI
        reading, writing = os.pipe()
        child = os.fork()
        if child == 0:
            os.write(writing, b"x")
            time.sleep(1)
            os._exit(9)
        os.read(reading, 1)
        os.kill(child, 15)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    command = ["mpirun", "-n", "1", PYTHON, job]
    assert sandbox.run(*efa, *command, env={"RDMAV_FORK_SAFE": 1}).stdout == "9\n"
    assert sandbox.guard(*command, mode="fix", stack=efa).stdout == "-15\n"


@pytest.mark.mpi
def test_a_worker_gets_back_the_sigterm_handler_that_libfabric_replaced(sandbox, efa):
    job = sandbox.script("""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit(7))
        from mpi4py import MPI
        if os.fork() == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(9)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    command = ["mpirun", "-n", "1", PYTHON, job]
    assert sandbox.guard(*command, mode="fix", stack=efa).stdout == "7\n"


def test_2000_forks_among_allocating_threads_never_hang(sandbox, efa):
    job = sandbox.script("""
        import threading, time
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        def allocate():
            while True:
                libc.free(ctypes.c_void_p(libc.malloc(5000)))
                libc.malloc_trim(0)
        start_fabric()
        sys.setswitchinterval(1e-4)
        for _ in range(3):
            threading.Thread(target=allocate, daemon=True).start()
        for _ in range(2000):
            child = os.fork()
            if child == 0:
                libc.malloc_trim(0)  # Takes the lock of every arena.
            reap(child)
    """)
    assert sandbox.guard(PYTHON, job, mode="fix", stack=efa, timeout=300).returncode == 0
    assert sandbox.finding()["count"] == 2000


@pytest.mark.namespaces
@pytest.mark.pythons
def test_the_handler_is_never_skipped_while_a_device_is_open(sandbox, efa):
    job = sandbox.script("""
        import multiprocessing, subprocess
        def start_pool():
            try:
                multiprocessing.get_context("fork").Pool(1).terminate()
                print("forked")
            except RuntimeError as error:
                print(error)
        start_fabric()
        start_pool()
        with open("/dev/infiniband/uverbs0"):
            start_pool()
            print(subprocess.check_output(["echo", "spawned"], text=True), end="")
        start_pool()
    """)
    stack = [*sandbox.in_mount_namespace(PRETEND_DEVICE), *efa]
    before, refusal, tool, after = sandbox.guard(
        python("3.9"), job, mode="fix", stack=stack
    ).stdout.splitlines()
    assert (before, tool, after) == ("forked", "spawned", "forked")
    assert "registered memory is at risk" in refusal
    assert "Fix: forkguard run --workers server" in refusal


SHOW_VARIABLES = ["sh", "-c", "echo ${FI_EFA_FORK_SAFE-unset} ${RDMAV_FORK_SAFE-unset}"]


@pytest.mark.parametrize(
    ("setup", "mode", "own", "expected"),
    [
        (PRETEND_DEVICE, "fix", {}, "1"),
        (PRETEND_DEVICE, "fix", {"FI_EFA_FORK_SAFE": 0}, "0"),
        (PRETEND_DEVICE, "fix", {"FI_EFA_USE_HUGE_PAGE": 1}, "unset"),
        (PRETEND_DEVICE, "spawn", {}, "unset"),
        ("true", "fix", {}, "unset"),
    ],
    ids=["device", "the user's own value", "a clashing variable", "another mode", "no device"],
)
@pytest.mark.namespaces
def test_the_variable_is_set_only_where_it_is_needed(sandbox, setup, mode, own, expected):
    stack = sandbox.in_mount_namespace(setup)
    result = sandbox.guard(*SHOW_VARIABLES, mode=mode, stack=stack, env=own)
    assert result.stdout == f"{expected} unset\n"
    assert result.stderr.count("set FI_EFA_FORK_SAFE=1, since") == (expected == "1")
    assert sandbox.report()["settings"] == ["FI_EFA_FORK_SAFE=1"] * (expected == "1")


@pytest.mark.parametrize(
    ("start", "blamed"),
    [
        ("import os", None),
        ("import json\nfrom mpi4py import MPI", "job.py:2 (from mpi4py import MPI)"),
        ("import json\nimport helper\nimport csv", "job.py:2 (import helper)"),
        ("import ctypes\n\nctypes.CDLL('libfabric.so.1')", "job.py:3 (ctypes.CDLL("),
    ],
)
@pytest.mark.mpi
@pytest.mark.namespaces
@pytest.mark.pythons
def test_a_late_install_names_the_line_to_move_it_above(sandbox, efa, start, blamed):
    sandbox.write("helper.py", "from mpi4py import MPI")
    install = "import forkguard, os\nforkguard.install(mode='fix')\nforkguard.install()"
    job = sandbox.write("job.py", f"{start}\n{install}\nprint(os.getenv('FI_EFA_FORK_SAFE'))")
    stack = [*sandbox.in_mount_namespace(PRETEND_DEVICE), *efa]
    result = sandbox.run(*stack, python("3.9"), job, env=IMPORTABLE)
    (line,) = result.stderr.splitlines()
    assert result.stdout == ("None\n" if blamed else "1\n")
    assert (f"move it above {blamed}" if blamed else "set FI_EFA_FORK_SAFE=1, since") in line
