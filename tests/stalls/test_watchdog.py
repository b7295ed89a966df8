"""The watchdog and the call tracker do not change how a healthy job behaves."""

import os
import select
import socket

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    IMPORTABLE,
    JOBS,
    PYTHON,
    PYTHON_VERSIONS,
    python,
    slurm,
    stall_guard,
    stall_of,
)
from support.stacks import need
from support.stall_jobs import stall_script

THREADS = "import os; print(sorted(open(f'/proc/self/task/{t}/comm').read() for t in os.listdir('/proc/self/task')))"  # noqa: E501


@pytest.mark.mpi
def test_thread_and_mpi_wrappers_come_only_with_the_flag(sandbox):
    job = sandbox.script(f"""
        {THREADS}
        from mpi4py import MPI
        found = (ctypes.c_char_p * 4)()
        ctypes.CDLL(None).dladdr(ctypes.CDLL("libmpi.so.40").MPI_Bcast, found)
        print("direct" if b"libmpi" in found[0] else "recorded")
    """)
    plain = sandbox.guard(PYTHON, job, env=HEALTHY_MPI).stdout
    watched = sandbox.run(*stall_guard(sandbox, limit=60), PYTHON, job, env=HEALTHY_MPI).stdout
    assert "forkguard" not in plain
    assert "direct" in plain
    assert "recorded" in watched


def test_shells_get_no_thread(sandbox):
    result = sandbox.run(*stall_guard(sandbox), "sh", "-c", "ls /proc/$$/task | wc -l")
    assert result.stdout == "1\n"


@pytest.mark.pythons
@pytest.mark.parametrize("version", ["3.12", PYTHON_VERSIONS[-1]])
@pytest.mark.parametrize("own_threads", [0, 1])
def test_pythons_warning_at_fork_is_unchanged(sandbox, version, own_threads):
    job = sandbox.script(f"""
        import threading, time, warnings
        for _ in range({own_threads}):
            threading.Thread(target=time.sleep, args=[99], daemon=True).start()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(200):
                reap(os.fork())
        print(len(caught), len(os.listdir("/proc/self/task")))
    """)
    warnings, threads = map(int, sandbox.run(python(version), job).stdout.split())
    assert warnings == 200 * own_threads
    watched = sandbox.run(*stall_guard(sandbox), python(version), job)
    assert watched.stdout.split() == [str(warnings), str(threads + 1)]


def test_watchdog_takes_none_of_the_jobs_descriptors_or_signals(sandbox):
    job = sandbox.script("""
        import signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGUSR1)
        numbers, end = set(), time.monotonic() + 1.5
        while time.monotonic() < end:
            numbers.add(os.open("/dev/null", os.O_RDONLY))
            os.closerange(3, 100)
        print(numbers, signal.sigwait([signal.SIGUSR1]))
    """)
    assert sandbox.run(*stall_guard(sandbox), PYTHON, job).stdout == "{3} 10\n"


@pytest.mark.pythons
def test_job_may_still_set_its_user(sandbox):
    """glibc signals every thread for that. The fork makes the watchdog restart."""
    job = sandbox.script("reap(os.fork())\nos.setuid(os.getuid())\nprint('done')")
    assert sandbox.run(*stall_guard(sandbox), python("3.12"), job, timeout=30).stdout == "done\n"


@pytest.mark.pythons
@pytest.mark.namespaces
@pytest.mark.parametrize("way", ["run", "install"])
@pytest.mark.parametrize(
    "call",
    [
        "os.unshare(os.CLONE_NEWUSER) or 0",
        "os.setns(os.open('/proc/self/ns/mnt', os.O_RDONLY)) or 0",
        "libc.unshare(os.CLONE_NEWUSER)",
        "libc.setns(os.open('/proc/self/ns/mnt', os.O_RDONLY), 0)",
        "libc.syscall({'x86_64': 272, 'aarch64': 97}[os.uname().machine], os.CLONE_NEWUSER)",
    ],
)
def test_job_may_still_enter_a_namespace_that_allows_no_threads(sandbox, call, way):
    job = sandbox.script(f"""
        if sys.argv[1:] == ["install"]:
            import forkguard
            forkguard.install(out="records", stall_after=60)
        libc = ctypes.CDLL("libc.so.6")
        print({call}, len(os.listdir("/proc/self/task")))
    """)
    need(sandbox.run(python("3.12"), job).stdout == "0 1\n", "the right to unshare")
    guard = stall_guard(sandbox) if way == "run" else []
    assert sandbox.run(*guard, python("3.12"), job, way, env=IMPORTABLE).stdout == "0 2\n"


@pytest.mark.namespaces
def test_job_may_enter_a_namespace_without_proc(sandbox):
    job = sandbox.script("""
        libc = ctypes.CDLL("libc.so.6")
        print(libc.mount(b"none", b"/proc", b"tmpfs", 0, None), libc.unshare(0x10000000))
    """)
    alone = sandbox.in_mount_namespace(":")
    assert sandbox.run(*stall_guard(sandbox), *alone, PYTHON, job).stdout == "0 0\n"


def test_program_that_ends_by_pthread_exit_still_ends_and_flushes(sandbox):
    job = sandbox.script("""
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"kept", ctypes.c_void_p(libc.fopen(b"results", b"w")))
        libc.printf(b"buffered")
        libc.pthread_exit(None)
    """)
    quiet = {"PYTHONUNBUFFERED": ""}
    result = sandbox.run(*stall_guard(sandbox), PYTHON, job, env=quiet, timeout=20)
    assert (result.returncode, result.stdout) == (0, "buffered")
    assert (sandbox.directory / "results").read_text() == "kept"


@pytest.mark.pythons
@pytest.mark.parametrize("stream", [1, 2])
def test_job_that_logs_through_tee_ends(sandbox, stream):
    """The fork makes the watchdog restart, while the stream is tee's pipe."""
    job = sandbox.script(f"""
        import subprocess
        tee = subprocess.Popen(["tee", "log"], stdin=subprocess.PIPE)
        saved = os.dup({stream})
        os.dup2(tee.stdin.fileno(), {stream})
        reap(os.fork())
        os.write({stream}, b"trained")
        os.dup2(saved, {stream})
        tee.stdin.close()
        tee.wait(30)
    """)
    result = sandbox.run(*stall_guard(sandbox, limit=60), python("3.12"), job)
    assert (result.returncode, result.stdout) == (0, "trained")


@pytest.mark.parametrize(
    "closing",
    [
        "os.close(1)",
        "os.close(2)",
        "os.dup2(os.open('/dev/null', os.O_WRONLY), 2)",
        "saved = os.dup(2); os.close(2); time.sleep(0.5); os.close(saved)",
        "os.close(int(os.environ['PMI_FD']))",
    ],
)
def test_reader_sees_eof_on_what_the_job_closes(sandbox, closing):
    ours, theirs = socket.socketpair()
    guard = (
        f'eval "$({FORKGUARD} env --out {sandbox.out} --stall-after 60 --kill-on-stall)"; exec "$@"'
    )
    job = sandbox.script(f"import time\ntime.sleep(0.3)\n{closing}\nsys.stdin.read()")
    with ours:
        with theirs:
            options = {"env": {"PMI_FD": theirs.fileno()}, "pass_fds": [theirs.fileno()]}
            process = sandbox.start("sh", "-c", guard, "sh", PYTHON, job, **options)
        closed = (
            ours if "PMI_FD" in closing else process.stdout if "1" in closing else process.stderr
        )
        assert select.select([closed], [], [], 30)[0]
        assert os.read(closed.fileno(), 100) == b""
    assert process.poll() is None


@pytest.mark.mpi
@pytest.mark.parametrize("saves_a_copy", [True, False])
def test_stall_reaches_the_log_of_a_rank_that_has_redirected_its_errors(sandbox, saves_a_copy):
    job = stall_script(
        sandbox,
        f"""
        import time
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        stall_limit.apply()
        saved = {saves_a_copy} and os.dup(2)
        os.dup2(os.open("own.log", os.O_WRONLY | os.O_CREAT), 2)
        time.sleep(100) if MPI.COMM_WORLD.rank else MPI.COMM_WORLD.Barrier()
    """,
    )
    mpirun = f"mpirun -n 2 {' '.join(map(str, stall_guard(sandbox)))} {PYTHON} {job}"
    result = sandbox.run("sh", "-c", mpirun, env=HEALTHY_MPI)
    assert result.stderr.count("Rank 0 waits in MPI_Barrier") == saves_a_copy
    assert (sandbox.directory / "own.log").read_text() == ""


@pytest.mark.mpi
def test_collectives_write_nothing_and_give_the_same_results(sandbox):
    job = sandbox.script("""
        import numpy
        from mpi4py import MPI
        def written():
            return open("/proc/thread-self/io").read().split()[3]
        world = MPI.COMM_WORLD
        halves, nobody = world.Split(world.rank % 2), world.Split(MPI.UNDEFINED)
        grid, value, got = world.Create_cart([2]), numpy.full(2, world.rank + 1.0), numpy.zeros(2)
        before = written()
        for _ in range(2000):
            world.Allreduce(value, got)
        assert written() == before and got.tolist() == [3, 3] and nobody == MPI.COMM_NULL
        grid.Sendrecv(value, 1 - world.rank, 7, got, 1 - world.rank, 7)
        assert got[0] == 2 - world.rank and halves.allgather(world.rank) == [world.rank]
        for _ in range(500):
            world.Dup().Free()
        try:
            world.Bcast(value, root=5)
        except MPI.Exception as error:
            print(error.error_class == MPI.ERR_ROOT)
    """)
    command = ["mpirun", "-n", 2, PYTHON, job]
    result = sandbox.run(*stall_guard(sandbox, limit=600), *command, env=HEALTHY_MPI)
    assert (result.returncode, result.stdout.count("True"), result.stderr) == (0, 2, "")


@pytest.mark.torch
def test_hooks_work_with_compiled_code_and_a_process_group_written_in_python(sandbox):
    job = sandbox.script("""
        import pickle, torch, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        @torch.compile(backend="eager", fullgraph=True)
        def step(tensor):
            dist.all_reduce(tensor)
            return tensor + 1

        class Own(dist.ProcessGroup):
            pass

        print(step(torch.ones(1)), pickle.loads(pickle.dumps(dist.init_process_group)).__name__)
        try:
            Own(0, 1).barrier(dist.BarrierOptions())
        except Exception as error:
            print(type(error).__name__)
        dist.destroy_process_group()
    """)
    environment = {"GLOO_SOCKET_IFNAME": "lo"}
    plain = sandbox.run(PYTHON, job, env=environment)
    watched = sandbox.run(*stall_guard(sandbox, limit=60), PYTHON, job, env=environment)
    assert plain.returncode == watched.returncode == 0
    assert (watched.stdout, watched.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.mpi
def test_kill_ends_the_jobs_orphans_and_no_other_process(sandbox):
    bystander = sandbox.start("sleep", 100)
    script = (
        f"(setsid sleep 100 & echo $! >orphan); mpirun -n 2 {PYTHON} {JOBS}/stalls.py mpi blocked"
    )
    result = sandbox.run(*stall_guard(sandbox), "sh", "-c", script, env=HEALTHY_MPI, timeout=60)
    assert result.returncode == 124  # The orphan held our pipe, so it has ended too.
    assert bystander.poll() is None


@pytest.mark.mpi
@pytest.mark.slurm
@pytest.mark.namespaces
def test_stall_of_one_step_leaves_another_step_of_the_run_alone(sandbox):
    hung = f"mpirun -n 2 {PYTHON} {JOBS}/stalls.py mpi blocked"
    job = sandbox.script("""
        import time
        open("started", "w").close()
        while not os.path.exists("killed"):
            time.sleep(0.1)
        print("done")
    """)
    healthy = f"srun -n 2 --overcommit {PYTHON} {job} & until [ -e started ]; do sleep 0.1; done"
    guard = f'eval "$({FORKGUARD} env --out {sandbox.out} --stall-after 1 --kill-on-stall)"'
    script = f"{guard}; {healthy}; {hung}; echo $?; touch killed; wait"
    result = sandbox.run(*slurm(), "sh", "-c", script, env=HEALTHY_MPI)
    assert sorted(result.stdout.split()) == ["124", "done", "done"]
    assert stall_of(sandbox.report()["findings"])["ranks"] == [1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--stall-after", "soon"], "'soon' is no number of seconds"),
        (["--stall-after", "0"], "must be between"),
        (["--stall-after", "nan"], "must be between"),
        (["--kill-on-stall"], "--kill-on-stall needs --stall-after"),
    ],
)
def test_bad_settings(sandbox, words, cause):
    result = sandbox.run(FORKGUARD, "run", *words, "true")
    assert result.returncode == 125
    assert cause in result.stderr


LOW_CPU_JOB = """
    import shutil, signal, socket, subprocess, threading, time
    from mpi4py import MPI
    world = MPI.COMM_WORLD

    def farm():
        for task in range(5):
            if world.rank == 0:
                world.send(task, 1)
                world.recv(source=1)
            elif world.rank == 1:
                world.recv(source=0)
                end = time.monotonic() + 1.2
                while time.monotonic() < end:
                    time.sleep(0.1)
                world.send(task, 0)

    def upload():
        ours, theirs = socket.socketpair()
        def serve():
            while theirs.recv(65536):
                time.sleep(0.05)
        threading.Thread(target=serve, daemon=True).start()
        ours.sendall(bytes(130 * 65536))

    def disk():  # Until its child execs, the caller of posix_spawn sleeps as on a disk.
        os.mkfifo("fifo")
        subprocess.Popen("sleep 7; : >fifo", shell=True)
        opening = (os.POSIX_SPAWN_OPEN, 0, "fifo", os.O_RDONLY, 0)
        os.posix_spawn("/bin/true", ["true"], {}, file_actions=[opening])

    def deleted():
        shutil.rmtree("records")
        time.sleep(7)

    world.Barrier()
    stall_limit.apply()
    world.Barrier()  # apply() writes in the directory that rank 0 may delete.
    if world.rank == 0 or sys.argv[1] == "farm":
        globals()[sys.argv[1]]()
    world.Barrier()
    stall_limit.lift()
"""


@pytest.mark.mpi
@pytest.mark.parametrize("way", ["farm", "upload", "disk", "deleted"])
def test_job_that_makes_progress_without_using_cpu_is_not_ended(sandbox, way):
    job = stall_script(sandbox, LOW_CPU_JOB)
    command = ["mpirun", "-n", 3 if way == "farm" else 2, PYTHON, job, way]
    result = sandbox.run(*stall_guard(sandbox, limit=2), *command, env=HEALTHY_MPI)
    assert result.returncode == 0
    assert "the stall" in result.stderr
    assert "is stuck" not in result.stderr


@pytest.mark.mpi
def test_time_spent_suspended_is_no_wait(sandbox):
    job = stall_script(
        sandbox,
        """
        import subprocess, time
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        pids = " ".join(map(str, world.allgather(os.getpid())))
        stall_limit.apply()
        if world.rank == 0:
            time.sleep(0.5)
            subprocess.run(f"kill -STOP {pids}; sleep 5; kill -CONT {pids}", shell=True)
            time.sleep(1)
        world.Barrier()
        stall_limit.lift()
    """,
    )
    result = sandbox.run(
        *stall_guard(sandbox, limit=4), "mpirun", "-n", 2, PYTHON, job, env=HEALTHY_MPI
    )
    assert result.returncode == 0
    assert "MPI_Barrier" not in result.stderr


@pytest.mark.mpi
@pytest.mark.parametrize("seconds", ["5", "$((5 * OMPI_COMM_WORLD_RANK))"])
def test_rank_that_is_a_script_may_continue_after_a_failed_program(sandbox, seconds):
    script = f"{PYTHON} -c 'exit(1)'; sleep {seconds}; echo done"
    command = ["mpirun", "-n", 2, "sh", "-c", script]
    result = sandbox.run(*stall_guard(sandbox), *command, env=HEALTHY_MPI)
    assert (result.returncode, result.stdout) == (0, "done\ndone\n")
