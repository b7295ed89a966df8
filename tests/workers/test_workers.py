"""--workers server, on the real libfabric 1.11.0."""

import os
import signal

import pytest
from support import (
    FORKGUARD,
    IMPORTABLE,
    JOBS,
    LIBRARY_TEXT,
    PYTHON,
    PYTHON_VERSIONS,
    is_alive,
    line_of,
    place,
    processes_in_session,
    python,
    wait_until,
    where,
)

FIRST_USE = "workers come from a fork server"
MPIRUN = ["mpirun", "-n", "2"]
RUN = """
    import multiprocessing
    def run(target, *arguments):
        process = multiprocessing.Process(target=target, args=arguments)
        process.start()
        process.join()
        return process.exitcode
"""


def served(sandbox):
    return [FORKGUARD, "run", "--out", sandbox.out, "--workers", "server", "--"]


def cure(sandbox, efa, *command, launcher=()):
    """Show that the job aborts, then return its result with the server."""
    unguarded = sandbox.run(*efa, *launcher, *command)
    assert unguarded.returncode != 0
    assert LIBRARY_TEXT in unguarded.stderr
    result = sandbox.run(*efa, *served(sandbox), *launcher, *command)
    assert result.returncode == 0
    assert LIBRARY_TEXT not in result.stderr
    forks = sandbox.report()["forks"]
    verdicts = {fork["verdict"] for fork in forks if fork["action"] != "served"}
    assert verdicts <= {"safe", "child-may-hang"}  # mpirun has threads as it forks the ranks.
    return result


@pytest.mark.parametrize(
    ("job", "version", "output"),
    [
        ("loader_job.py", None, "total 170688, 64 samples from workers\n"),
        ("pool_job.py", None, "total 29700\n"),
        ("pool_job.py", "3.8", "total 29700\n"),
        ("pool_job.py", "3.9", "total 29700\n"),
    ],
)
@pytest.mark.mpi
@pytest.mark.pythons
@pytest.mark.torch
def test_an_unchanged_job_finishes_under_mpirun(sandbox, efa, job, version, output):
    result = cure(sandbox, efa, python(version) if version else PYTHON, JOBS / job, launcher=MPIRUN)

    assert result.stdout == output
    assert result.stderr.count(FIRST_USE) == 2
    (fork,) = [fork for fork in sandbox.report()["forks"] if fork["action"] == "served"]
    assert (where(fork), fork["ranks"], fork["count"]) == (place(JOBS / job), [0, 1], 4)


@pytest.mark.parametrize("version", PYTHON_VERSIONS)
@pytest.mark.pythons
def test_a_worker_inherits_what_a_forked_one_does(sandbox, efa, version):
    command = [python(version), JOBS / "inheriting_job.py"]
    forked = sandbox.run(*command)
    assert forked.returncode == 0

    assert cure(sandbox, efa, *command, "fabric").stdout == forked.stdout


@pytest.mark.mpi
def test_globals_and_user_modules_are_current_and_mpi_starts_once(sandbox, efa):
    sandbox.write("project/__init__.py", "")
    sandbox.write("project/config.py", "SCALE = 1\nROWS = []")
    sandbox.write(
        "project/work.py",
        """
        from mpi4py import MPI
        from project import config
        MPI.COMM_WORLD.barrier()
        def scaled(n):
            return n * config.SCALE + len(config.ROWS)
        """,
    )
    sandbox.write("late.py", "from mpi4py import MPI\nSIZE = MPI.COMM_WORLD.Get_size()")
    job = sandbox.write(
        "job.py",
        """
        import multiprocessing
        from project import config
        OFFSET = 0
        from project.work import MPI, scaled
        comm = MPI.COMM_WORLD
        def task(n):
            import late
            return scaled(n) + OFFSET, comm.rank, late.SIZE
        for OFFSET, config.SCALE in ((100, 2), (200, 3)):
            config.ROWS += range(1000)
            with multiprocessing.Pool(2) as pool:
                results = comm.gather(pool.apply(task, [1]))
            if comm.rank == 0:
                print(results)
        """,
    )
    assert cure(sandbox, efa, PYTHON, job, launcher=MPIRUN).stdout.splitlines() == [
        "[(1102, 0, 2), (1102, 1, 2)]",
        "[(2203, 0, 2), (2203, 1, 2)]",
    ]


@pytest.mark.mpi
def test_what_cannot_be_carried_fails_only_where_it_is_used(sandbox, efa):
    job = sandbox.script(
        RUN
        + """
    import mmap
    from mpi4py import MPI
    comm, numbers, anonymous = MPI.COMM_WORLD, (n for n in range(3)), mmap.mmap(-1, 10)
    class Broken(bytearray):
        def __reduce_ex__(self, protocol):
            return int, ("no number",)
    print(run(lambda held: None, [comm, numbers, anonymous]))
    print(run(lambda: comm.barrier()), run(lambda: next(numbers)), run(lambda: anonymous[0]))
    try:
        run(print, Broken())
    except Exception as error:
        print(error)
    """
    )
    result = cure(sandbox, efa, PYTHON, job, launcher=["mpirun", "-n", "1"])

    assert result.stdout.startswith("0\n1 1 1\nforkguard's fork server cannot start Process-5")
    assert "no number" in result.stdout
    assert (
        "forkguard cannot carry __main__.comm (a mpi4py.MPI.Intracomm) to a worker of the fork "
        "server: MPI does not run in workers. Use it in the rank only, and give the worker the "
        "result."
    ) in result.stderr
    assert "__main__.numbers (a generator)" in result.stderr
    assert "__main__.anonymous (a mmap.mmap)" in result.stderr


def test_a_global_that_no_worker_names_is_not_copied(sandbox, efa):
    job = sandbox.script(
        RUN
        + """
    class Watched(bytearray):
        def __reduce_ex__(self, protocol):
            print("copied")
            return list, ()
    data = ["old"] * 1000
    start_fabric()
    data = Watched()
    run(lambda: print(hasattr(sys, "data") and sys.data))
    run(lambda: print(globals()["da" + "ta"]))
    """
    )
    assert cure(sandbox, efa, PYTHON, job).stdout == "False\ncopied\n[]\n"


@pytest.mark.torch
def test_a_data_loader_keeps_its_behaviour(sandbox, efa):
    job = sandbox.script(
        """
        import multiprocessing, random
        if "fabric" in sys.argv:
            start_fabric()
        import numpy, torch
        from torch.utils.data import DataLoader, Dataset
        torch.manual_seed(1)
        numpy.save("rows.npy", numpy.arange(8))
        seen = torch.zeros(8).share_memory_()
        marks = numpy.frombuffer(multiprocessing.RawArray("d", 8))
        class Rows(Dataset):
            def __init__(self):
                self.big, self.small = torch.arange(100_000), torch.zeros(1)
                self.array, self.mapped = numpy.arange(100_000), numpy.load("rows.npy", "r")
            def __len__(self):
                return 8
            def __getitem__(self, i):
                seen[i] += 1
                marks[i] += 1
                self.small += 1
                fixed = self.big[i] + self.array[i] + self.mapped[i] + EPOCH + BASE
                return fixed + random.randrange(9) + torch.randint(9, ())
        def initialize(worker):
            global BASE
            BASE = 100 * worker
        rows = Rows()
        for persistent in (False, True):
            loader = DataLoader(rows, 2, True, num_workers=2, worker_init_fn=initialize,
                                persistent_workers=persistent, collate_fn=lambda b: torch.stack(b))
            for EPOCH in (1000, 2000):
                print([batch.tolist() for batch in loader])
        print(seen, marks, rows.small)
        """
    )
    forked = sandbox.run(PYTHON, job)
    assert forked.returncode == 0

    assert cure(sandbox, efa, PYTHON, job, "fabric").stdout == forked.stdout


def test_the_multiprocess_package_is_served_too(sandbox, efa):
    job = sandbox.script(
        """
        import multiprocess
        start_fabric()
        FACTOR = 3
        with multiprocess.Pool(2) as pool, multiprocess.Manager() as manager:
            print(pool.map(lambda n: n * FACTOR, range(3)), manager.list([1])[0])
        """
    )
    assert cure(sandbox, efa, PYTHON, job).stdout == "[0, 3, 6] 1\n"


def test_terminate_works_and_the_server_is_not_a_child_of_the_rank(sandbox, efa):
    job = sandbox.script(
        """
        import multiprocessing, time
        start_fabric()
        try:
            os.wait()
        except ChildProcessError:
            print("no child")
        process = multiprocessing.Process(target=time.sleep, args=[60])
        process.start()
        process.terminate()
        process.join()
        print(process.exitcode)
        """
    )
    assert cure(sandbox, efa, PYTHON, job).stdout == "no child\n-15\n"


def test_a_python_with_no_worker_and_no_fabric_gets_no_server(sandbox):
    code = "import multiprocessing, sys; print('forkguard._job.workers.server' in sys.modules)"
    result = sandbox.run(*served(sandbox), PYTHON, "-c", code)

    assert (result.stdout, sandbox.report()["forks"]) == ("False\n", [])


INSTALLING_JOB = (
    RUN
    + """
    import forkguard
    if sys.argv[1] == "early":
        forkguard.install(workers="server", out=sys.argv[2])
    from mpi4py import MPI  # blame
    if sys.argv[1] == "late":
        forkguard.install(workers="server", out=sys.argv[2])
    VALUE = multiprocessing.Value("i", 0)
    run(lambda: setattr(VALUE, "value", MPI.COMM_WORLD.size))
    print(VALUE.value)
    """
)


@pytest.mark.parametrize("version", ["3.8", "3.11"])
@pytest.mark.parametrize("when", ["early", "late"])
@pytest.mark.mpi
@pytest.mark.pythons
def test_install_cures_and_says_when_it_is_late(sandbox, efa, version, when):
    job = sandbox.script(INSTALLING_JOB)
    command = [*efa, "mpirun", "-n", "1", python(version), job]
    assert LIBRARY_TEXT in sandbox.run(*command, "never", env=IMPORTABLE).stderr

    result = sandbox.run(*command, when, sandbox.out, env=IMPORTABLE)

    assert (result.returncode, result.stdout) == (0, "1\n")
    advice = [line for line in result.stderr.splitlines() if "starts after the fabric" in line]
    assert [f"job.py:{line_of(job)} " in line for line in advice] == [True] * (when == "late")


@pytest.mark.mpi
def test_a_python_that_ignores_pythonpath_is_served(sandbox, efa):
    result = cure(sandbox, efa, PYTHON, "-I", JOBS / "pool_job.py", launcher=MPIRUN)

    assert result.stdout == "total 29700\n"


def test_guard_serves_its_block_only(sandbox):
    job = sandbox.script(
        RUN
        + """
    import forkguard
    rank = os.getpid()
    with forkguard.guard(workers="server", out="records"):
        run(lambda: print(os.getppid() == rank))
    run(lambda: print(os.getppid() == rank))
    """
    )
    assert sandbox.run(PYTHON, job).stdout == "False\nTrue\n"


WAITING_JOB = """
    import multiprocessing, time
    start_fabric()
    with multiprocessing.Pool(2) as pool:
        server = pool.apply(os.getppid)
        pool.map_async(time.sleep, [600, 600])
        print(os.getpid(), server, *(child.pid for child in multiprocessing.active_children()))
        sys.stdin.read()
"""


@pytest.mark.parametrize("ending", ["exit", "SIGKILL", "Ctrl-C"])
def test_the_server_and_its_workers_end_with_the_rank(sandbox, efa, ending):
    job = sandbox.start(*efa, *served(sandbox), PYTHON, sandbox.script(WAITING_JOB))
    rank, *others = map(int, job.stdout.readline().split())
    assert [is_alive(pid) for pid in others] == [True] * 3

    if ending == "SIGKILL":
        os.kill(rank, signal.SIGKILL)
    elif ending == "Ctrl-C":
        os.killpg(job.pid, signal.SIGINT)
    job.communicate(timeout=60)  # It returns once nobody holds the pipes.

    wait_until(lambda: not processes_in_session(job.pid))


def test_no_descriptor_leaks_and_a_killed_server_is_replaced(sandbox, efa):
    job = sandbox.script(
        """
        import gc, multiprocessing, time
        start_fabric()
        def counts():
            with multiprocessing.Pool(2) as pool:
                server = pool.apply(os.getppid)
            pool.join()
            del pool
            gc.collect()
            return server, len(os.listdir("/proc/self/fd"))
        def held_by(server):
            process = multiprocessing.Process(target=lambda: os._exit(len(os.listdir(server))))
            process.start()
            process.join()
            return process.exitcode
        server, _ = first = counts()
        before = held_by(f"/proc/{server}/fd")
        is_constant = all(counts() == first for _ in range(10))
        # The server may not have closed its end of the newest worker's channel yet.
        print(is_constant, held_by(f"/proc/{server}/fd") <= before + 1)
        sleeper = multiprocessing.Process(target=time.sleep, args=[600])
        sleeper.start()
        os.kill(server, 9)
        sleeper.join()
        print(sleeper.exitcode, counts()[0] != server)
        """
    )
    assert cure(sandbox, efa, PYTHON, job).stdout == "True True\n-9 True\n"


def test_wrappers_mappings_and_settings_arrive_as_after_a_fork(sandbox, efa):
    job = sandbox.script(
        RUN
        + """
    import builtins, collections, csv, decimal, tempfile
    start_fabric()
    class Wrapper:
        def __init__(self, inner): self.inner = inner
        def __getattr__(self, name): return getattr(self.inner, name)
    class Recent(collections.OrderedDict):
        def __init__(self, size): self.size = size; self["a"] = 1
    class Vocabulary(collections.defaultdict):
        def __init__(self): super().__init__(int)
    sys.stdout = Wrapper(sys.stdout)
    items, recent, words = Wrapper([1, 1]), Recent(3), Vocabulary()
    scratch = tempfile.NamedTemporaryFile()
    builtins.SCALE, decimal.getcontext().prec = 5, 2
    csv.field_size_limit(99)
    def work():
        print(items.count(1), recent.size, *recent, words["x"], os.path.getsize(scratch.name))
        print(SCALE, decimal.Decimal(1) / 3, csv.field_size_limit())
    print(run(work), os.path.exists(scratch.name))
    """
    )
    assert cure(sandbox, efa, PYTHON, job).stdout == "2 3 a 0 0\n5 0.33 99\n0 True\n"


def test_an_object_that_cannot_be_rebuilt_is_named_and_no_copy_is_finalized(sandbox, efa):
    job = sandbox.script(
        RUN
        + """
    import tempfile
    start_fabric()
    class Node:
        def __hash__(self): return self.key[0]
    scratch, graph = tempfile.NamedTemporaryFile(), Node()
    graph.key, graph.file = [1], scratch
    graph.neighbours = {graph}
    try:
        run(lambda: graph)
    except Exception as error:
        print(str(error).splitlines()[0], os.path.exists(scratch.name))
    """
    )
    output = cure(sandbox, efa, PYTHON, job).stdout
    assert "__main__.graph could not be rebuilt" in output
    assert output.endswith(" True\n")


@pytest.mark.torch
def test_a_data_loaders_worker_prints_what_it_cannot_rebuild(sandbox, efa):
    job = sandbox.script("""
        from torch.utils.data import DataLoader
        start_fabric()
        class Fragile(bytearray):
            def __reduce_ex__(self, protocol): return int, ("not a number",)
        next(iter(DataLoader(Fragile([1]), num_workers=1)))
    """)
    result = sandbox.run(*efa, *served(sandbox), PYTHON, job)
    assert result.returncode == 1
    assert "the arguments of Process-1 could not be rebuilt in the worker" in result.stderr
    assert "exited unexpectedly" in result.stderr


def test_no_descriptor_is_lost_while_the_user_has_too_many_in_transit(sandbox):
    job = sandbox.script("""
        import errno, resource, socket, threading
        from forkguard._job.workers.server import channel, descriptors
        if os.geteuid() == 0:  # Root has no such limit.
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        (sender, unread), (ours, theirs) = socket.socketpair(), channel.pair()
        try:
            for _ in range(2):
                sender.sendmsg([b"x"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, bytes(400))])
        except OSError as error:
            print(errno.errorcode[error.errno])
        threading.Timer(0.2, unread.close).start()
        descriptors.send_all(ours, excluded=range(3, 64))
        print([channel.receive(theirs)[0] for _ in range(2)])
    """)
    assert sandbox.run(PYTHON, job).stdout == (
        "ETOOMANYREFS\n[2, [(0, True), (1, True), (2, True)]]\n"
    )
