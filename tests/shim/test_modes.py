"""What raise and abort do at a dangerous fork, on the real libfabric 1.11.0."""

import signal

import pytest
from support import (
    IMPORTABLE,
    JOBS,
    LIBRARY_TEXT,
    PYTHON,
    place,
    python,
    where,
)
from support.pythons import PYTHON_VERSIONS, each_python

CATCHING_JOB = """
    import ctypes.util, multiprocessing, pickle, pty, subprocess
    from os import fork as early_name
    import forkguard
    start_fabric()
    if sys.argv[1] == "install":
        forkguard.install(mode="raise", out=sys.argv[2])
    attempts = {
        "os.fork": os.fork,
        "early name": early_name,
        "pty.fork": pty.fork,
        "Pool": lambda: multiprocessing.get_context("fork").Pool(1),
        "preexec_fn": lambda: subprocess.run(["true"], preexec_fn=os.getpid),
        "subprocess": lambda: subprocess.run(["true"]),
        "find_library": lambda: ctypes.util.find_library("m"),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except forkguard.UnsafeForkError as error:
            assert isinstance(error, RuntimeError) and not isinstance(error, OSError)
            assert pickle.loads(pickle.dumps(error)).event == error.event
            assert f"job.py:{error.event.where.line}" in str(error)
            print(name)
"""


@each_python(PYTHON_VERSIONS)
@pytest.mark.parametrize("way", ["run", "install"])
def test_raise_lets_a_script_catch_the_error_and_finish(sandbox, efa, version, way):
    command = [python(version), sandbox.script(CATCHING_JOB), way, sandbox.out]
    if way == "run":
        result = sandbox.guard(*command, mode="raise", stack=efa)
    else:
        result = sandbox.run(*efa, *command, env=IMPORTABLE)

    refused = ["os.fork", "early name", "pty.fork", "Pool", "preexec_fn"]
    if version in ("3.8", "3.9"):
        refused += ["subprocess", "find_library"]  # which swallows an OSError
    assert (result.returncode, result.stdout.splitlines()) == (0, refused)
    assert LIBRARY_TEXT not in result.stderr
    assert {fork["action"] for fork in sandbox.report()["forks"]} == {"refused"}


def test_raise_on_a_thread_while_the_main_one_is_blocked(sandbox, efa):
    job = sandbox.script("""
        from concurrent.futures import ThreadPoolExecutor
        def work():
            start_fabric()
            os.fork()
        print(type(ThreadPoolExecutor().submit(work).exception()).__name__)
    """)
    assert sandbox.guard(PYTHON, "-I", job, mode="raise", stack=efa).stdout == "UnsafeForkError\n"


def test_raise_leaves_a_real_oserror_alone(sandbox, efa):
    job = sandbox.script("""
        import subprocess
        start_fabric()
        subprocess.run(["no-such-program"])
    """)
    result = sandbox.guard(PYTHON, job, mode="raise", stack=efa)
    assert result.stderr.splitlines()[-1].startswith("FileNotFoundError")


@pytest.mark.mpi
def test_abort_prints_our_text_and_not_the_librarys(sandbox, efa):
    job = JOBS / "pool_job.py"
    result = sandbox.guard("mpirun", "-n", "2", PYTHON, job, mode="abort", stack=efa)
    assert result.returncode == 128 + signal.SIGABRT
    assert "stopping the job at a fork that would abort it" in result.stderr
    assert LIBRARY_TEXT not in result.stderr
    assert "Process received signal" not in result.stderr, "nor Open MPI's backtrace"
    assert (where(sandbox.finding()), sandbox.finding()["action"]) == (place(job), "aborted")


def test_10000_dangerous_forks_from_one_line_give_one_message_and_a_count(sandbox, efa):
    job = sandbox.script("""
        def attempt(depth):
            try:
                attempt(depth - 1) if depth else os.fork()  # blame
            except RuntimeError:
                pass
        start_fabric()
        for turn in range(10_000):
            attempt(turn % 7)
    """)
    result = sandbox.guard(PYTHON, job, mode="raise", stack=efa)
    assert result.returncode == 0
    assert result.stderr.count("refused a fork") == 1
    assert "10,000 forks" in result.stderr
    assert (where(sandbox.finding()), sandbox.finding()["count"]) == (place(job), 10_000)
    assert sum(path.stat().st_size for path in sandbox.out.iterdir()) < 20_000


def test_probing_the_handler_leaves_no_trace(sandbox, efa):
    job = sandbox.script("""
        import resource, signal, forkguard
        resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
        start_fabric()
        signal.signal(signal.SIGCHLD, lambda *_: print("SIGCHLD"))
        before = os.listdir("/proc/self/fd"), signal.pthread_sigmask(signal.SIG_BLOCK, [])
        print(forkguard.check().verdict)
        assert before == (os.listdir("/proc/self/fd"), signal.pthread_sigmask(signal.SIG_BLOCK, []))
        assert open(f"/proc/self/task/{os.getpid()}/children").read() == ""
    """)
    result = sandbox.run(*efa, PYTHON, job)
    assert (result.returncode, result.stdout, result.stderr) == (0, "will-abort\n", "")
    assert [path.name for path in sandbox.directory.iterdir()] == ["job.py"]
