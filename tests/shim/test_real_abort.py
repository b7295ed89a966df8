"""The abort of the real libfabric 1.11.0, without forkguard and then with it."""

import re
import signal

import pytest
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    IMPORTABLE,
    JOBS,
    LIBRARY_TEXT,
    OUR_HEADLINE,
    PYTHON,
    REPOSITORY,
    line_of,
    place,
    python,
    where,
)
from support.stacks import cached

MPIRUN = ["mpirun", "-n", "2"]
ABORTING_JOBS = [
    ("loader_job.py", "3.11", [0, 1]),
    ("pool_job.py", "3.11", [0, 1]),
    ("bare_fork_job.py", "3.11", [0, 1]),
    ("subprocess_job.py", "3.9", [1]),
]
each_job = pytest.mark.parametrize(("name", "version", "ranks"), ABORTING_JOBS)


def assert_blamed(sandbox, result, job, ranks):
    finding = sandbox.finding()
    assert (finding["problem"], finding["severity"]) == ("efa-fork-abort", "error")
    assert (where(finding), finding["ranks"]) == (place(job), ranks)
    for rank in ranks:
        at = rf"^forkguard\[{rank}\]:   at +\S*{job.name}:{line_of(job)} in "
        assert re.search(at, result.stderr, re.M)


@each_job
@pytest.mark.mpi
@pytest.mark.pythons
@pytest.mark.torch
def test_without_forkguard_the_job_dies_and_names_no_line(sandbox, efa, name, version, ranks):
    result = sandbox.run(*efa, *MPIRUN, python(version), JOBS / name)
    assert result.returncode != 0
    assert LIBRARY_TEXT in result.stderr
    assert name not in result.stderr


@each_job
@pytest.mark.mpi
@pytest.mark.pythons
@pytest.mark.torch
def test_run_names_the_line_and_the_ranks(sandbox, efa, name, version, ranks):
    result = sandbox.guard(*MPIRUN, python(version), JOBS / name, stack=efa)
    assert result.returncode != 0
    assert LIBRARY_TEXT in result.stderr, "log mode changes nothing"
    assert_blamed(sandbox, result, JOBS / name, ranks)
    coverage = sandbox.report()["coverage"]
    assert (coverage["ranks_seen"], coverage["world_size"]) == ([0, 1], 2)
    assert result.stderr.count("forkguard: error:") == 1, "the summary merges equal ranks"
    assert result.stderr.splitlines()[-1].endswith(f"forkguard report {sandbox.out}")


@each_job
@pytest.mark.parametrize("when", ["first", "after the fabric"])
@pytest.mark.mpi
@pytest.mark.pythons
@pytest.mark.torch
def test_install_names_the_line_and_the_ranks(sandbox, efa, name, version, ranks, when):
    source = (JOBS / name).read_text()
    anchor = "import " if when == "first" else "import MPI|fi_getinfo"
    install = f"import forkguard; forkguard.install(out={str(sandbox.out)!r})\n"
    line = re.search(rf"^.*({anchor}).*\n", source, re.M)
    at = line.start() if when == "first" else line.end()
    job = sandbox.write(name, source[:at] + install + source[at:])

    result = sandbox.run(*efa, *MPIRUN, python(version), job, env=IMPORTABLE)
    assert_blamed(sandbox, result, job, ranks)
    assert ("before forkguard.install() at" in result.stderr) == (when != "first")


@pytest.mark.mpi
def test_ranks_that_each_start_forkguard_share_one_default_run(sandbox, efa):
    job = JOBS / "pool_job.py"
    for runs_so_far in (1, 2):
        result = sandbox.run(*efa, *MPIRUN, FORKGUARD, "run", PYTHON, job)
        assert len(list(sandbox.default_runs.iterdir())) == runs_so_far
    report = sandbox.report("-v")
    (finding,) = report["findings"]
    assert (where(finding), finding["ranks"], finding["count"]) == (place(job), [0, 1], 2)
    assert report["coverage"]["processes"] == 2
    assert f"forkguard report {report['run']['directory']}" in result.stderr


@pytest.mark.mpi
def test_the_whole_message(sandbox, efa):
    job = sandbox.write("pool_job.py", (JOBS / "pool_job.py").read_text())
    result = sandbox.run(*efa, "mpirun", "-n", "1", *sandbox.guarded(), PYTHON, job)
    (fork,) = sandbox.records("fork")
    source = job.read_text().splitlines()[15].partition("#")[0].strip()
    launch, outermost = fork["python_stack"][0], fork["python_stack"][-1]
    expected = f"""\
this fork will abort the job, though nothing is at risk \
(efa-fork-abort; rank 0, {fork["host"]}, pid {fork["pid"]})
  at       pool_job.py:16 in main    {source}
  through  multiprocessing > os.fork
  stack    File "{job}", line {outermost["line"]}, in <module>
           File "{job}", line 16, in main
           [7 library frames: -v shows them]
           File "{launch["file"]}", line {launch["line"]}, in _launch
  why      libfabric 1.11.0 has armed a handler that aborts on any fork.
           Open MPI loaded it at pool_job.py:5.
           No RDMA device is open in this process.
  fix      forkguard run --mode fix ... lets the unchanged job finish
           export OMPI_MCA_btl=^ofi,openib,uct to keep Open MPI from starting libfabric
           start the workers before the fabric starts
           upgrade libfabric: from 1.11.2 it does not abort on hosts without EFA
  risky    RDMAV_FORK_SAFE=1 stops the abort, but on an RDMA host workers may then crash
  records  forkguard report {sandbox.out}
"""
    assert result.stderr.startswith("".join(f"forkguard[0]: {x}\n" for x in expected.splitlines()))

    finding = sandbox.finding()
    for text in finding["evidence"] + finding["fixes"]:
        assert text.replace("Risky: ", "") in expected, "C and Python use the same wording"


def test_the_record_holds_the_stacks_and_the_fabric(sandbox, efa):
    job = JOBS / "bare_fork_job.py"
    sandbox.guard(PYTHON, job, stack=efa)
    (fork,) = sandbox.records("fork")
    assert fork["thread"]["id"] == fork["pid"]
    assert fork["python_stack"] == [fork["where"]]
    assert "_PyEval_EvalFrameDefault" in [frame["symbol"] for frame in fork["native_stack"]]

    libraries = {library["name"]: library for library in fork["fabric"]["libraries"]}
    assert libraries["libfabric"]["version"] == "1.11.0"
    assert where(libraries["libfabric"]) == place(job, "CDLL")
    assert libraries["libibverbs"]["version"] == "44.0"
    handler = {"owner": "libfabric.so.1", "fabric": True, "prepare": True}
    assert {**handler, "parent": False, "child": False} in fork["fabric"]["handlers"]
    assert fork["fabric"]["devices"] == []
    assert where(sandbox.records("fabric")[-1]) == place(job, "fi_getinfo")


@pytest.mark.parametrize(
    ("setting", "is_cure"),
    [
        ("OMPI_MCA_btl=^ofi,openib,uct", True),
        ("RDMAV_FORK_SAFE=1", True),
        ("IBV_FORK_SAFE=", True),
        ("FI_EFA_FORK_SAFE=1", False),
        ("FI_PROVIDER=^efa", False),
        ("OMPI_MCA_mtl=^ofi", False),
        ("OMPI_MCA_mpi_warn_on_fork=0", False),
    ],
)
@pytest.mark.mpi
def test_the_verdict_follows_each_cure_and_non_cure(sandbox, efa, setting, is_cure):
    job = sandbox.script("from mpi4py import MPI\nreap(os.fork())")
    command = ["env", setting, "mpirun", "-n", "1", PYTHON, job]
    result = sandbox.guard(*command, stack=efa)
    assert (result.returncode == 0) == is_cure
    assert ("forkguard" in result.stderr) != is_cure


@pytest.mark.parametrize("mode", ["log", "raise", "abort"])
@pytest.mark.mpi
@pytest.mark.rdma
def test_debian_12s_libfabric_causes_no_message(sandbox, mode):
    result = sandbox.guard(*MPIRUN, PYTHON, JOBS / "pool_job.py", mode=mode, env=HEALTHY_MPI)
    assert (result.returncode, result.stdout, result.stderr) == (0, "total 29700\n", "")

    result = sandbox.guard(PYTHON, JOBS / "bare_fork_job.py", mode=mode)
    assert (result.returncode, result.stderr) == (0, "")
    fork = sandbox.records("fork")[-1]
    assert fork["verdict"] == "safe"
    assert "1.17.0" in [library["version"] for library in fork["fabric"]["libraries"]]


@pytest.mark.mpi
def test_subprocess_is_harmless_from_3_10(sandbox, efa):
    result = sandbox.guard(*MPIRUN, PYTHON, JOBS / "subprocess_job.py", mode="raise", stack=efa)
    assert (result.returncode, result.stdout, result.stderr) == (0, "the tool ran in /\n", "")


def test_an_unloaded_libfabric_is_harmless_even_when_loaded_again(sandbox, efa):
    job = sandbox.script("""
        import _ctypes
        _ctypes.dlclose(start_fabric()._handle)
        reap(os.fork())
        ctypes.CDLL("libfabric.so.1")
        reap(os.fork())
    """)
    result = sandbox.guard(PYTHON, job, mode="abort", stack=efa)
    assert (result.returncode, result.stderr) == (0, "")


def test_1_11_0_reads_its_variable_at_the_first_fork_only(sandbox, efa):
    job = sandbox.script("""
        import forkguard
        start_fabric()
        print(forkguard.check().verdict)
        os.environ["RDMAV_FORK_SAFE"] = "1"
        print(forkguard.check().verdict)
        reap(os.fork())
        del os.environ["RDMAV_FORK_SAFE"]
        print(forkguard.check().verdict)
        reap(os.fork())
    """)
    result = sandbox.run(*efa, PYTHON, job)
    assert (result.returncode, result.stdout.split()) == (0, ["will-abort", "safe", "safe"])


@pytest.mark.parametrize("caller", ["main thread", "another thread"])
@pytest.mark.parametrize("way", ["run", "install"])
def test_a_fork_from_a_cpp_thread_is_traced_to_its_python_caller(
    sandbox, efa, thread_forker, caller, way
):
    job = sandbox.script(f"""
        import threading, time, forkguard
        sys.path.append({str(thread_forker.parent)!r})
        import thread_forker
        forkguard.install(out={str(sandbox.out)!r}) if {way == "install"} else None
        start_fabric()
        def work():
            thread_forker.fork_on_new_thread()  # blame
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        thread = threading.Thread(target=work)
        work() if {caller == "main thread"} else (thread.start(), thread.join())
    """)
    guard = sandbox.guarded() if way == "run" else []
    result = sandbox.run(*efa, *guard, PYTHON, job, env={"PMI_RANK": 3})
    assert LIBRARY_TEXT in result.stderr
    assert_blamed(sandbox, result, job, [3])
    assert sandbox.finding()["through"] == "a native thread > thread_forker.so > fork"


@pytest.fixture
def plain_program(build):
    (library,) = cached("efa-stack").glob("usr/lib/*/libfabric.so.1")
    return lambda *flags: build("plain_program.c", "plain_program", str(library), *flags)


@pytest.mark.parametrize("flags", [("-g",), ("-gdwarf-4", "-no-pie")])
@pytest.mark.mpi
def test_a_c_program_is_blamed_by_symbol_and_by_line(sandbox, efa, plain_program, flags):
    result = sandbox.guard(*MPIRUN, plain_program(*flags), stack=efa)
    assert LIBRARY_TEXT in result.stderr
    assert re.search(r"at +plain_program\+0x\w+ in start_helper", result.stderr)
    finding = sandbox.finding()
    assert where(finding) == place(REPOSITORY / "tests/data/native/plain_program.c")
    assert (finding["where"]["function"], finding["ranks"]) == ("start_helper", [0, 1])


def test_a_c_program_without_a_line_table_still_gets_its_functions(sandbox, efa, plain_program):
    result = sandbox.guard(plain_program(), mode="raise", stack=efa)
    assert (result.returncode, result.stdout) == (3, "fork failed: Operation not permitted\n")
    finding = sandbox.finding()
    assert finding["where"] is None
    assert [frame["symbol"] for frame in finding["native_stack"][:2]] == ["start_helper", "main"]


@pytest.mark.parametrize("mode", ["log", "abort"])
def test_a_replaced_sigabrt_handler_hides_nothing(sandbox, efa, mode):
    job = sandbox.script("""
        start_fabric()
        libc = ctypes.CDLL(None)
        libc.signal(6, libc._exit)
        os.fork()  # blame
    """)
    result = sandbox.guard(PYTHON, job, mode=mode, stack=efa, env={"RANK": 0})
    assert result.returncode == (6 if mode == "log" else -signal.SIGABRT)
    assert_blamed(sandbox, result, job, [0])


@pytest.mark.parametrize("flag", ["-I", "-S", "-E", "-Xdev"])
@pytest.mark.pythons
def test_an_isolated_python_is_guarded(sandbox, efa, flag):
    job = JOBS / "bare_fork_job.py"
    result = sandbox.guard(PYTHON, flag, job, stack=efa, env={"RANK": 0})
    assert_blamed(sandbox, result, job, [0])
    result = sandbox.guard(python("3.9"), flag, job, mode="raise", stack=efa)
    assert "forkguard.UnsafeForkError" in result.stderr


@pytest.mark.mpi
@pytest.mark.pythons
def test_import_uuid_on_3_8(sandbox, efa):
    job = sandbox.write("job.py", "from mpi4py import MPI\nimport uuid  # blame\n")
    result = sandbox.guard(*MPIRUN, python("3.8"), job, stack=efa)
    assert LIBRARY_TEXT in result.stderr
    assert_blamed(sandbox, result, job, [0, 1])
    assert sandbox.finding()["through"] == "import uuid > platform > subprocess > fork + exec"


@pytest.mark.mpi
@pytest.mark.torch
def test_a_pip_installed_trainer_is_blamed_and_not_its_launch_script(sandbox, efa):
    sandbox.write("source/trainer.py", (JOBS / "loader_job.py").read_text() + "def main(): pass\n")
    sandbox.write(
        "source/pyproject.toml",
        '[project]\nname = "trainer"\nversion = "1"\nscripts = { trainer = "trainer:main" }\n',
    )
    pip = [PYTHON, "-m", "pip", "install", "--no-build-isolation", "--no-index", "--prefix", "env"]
    assert sandbox.run(*pip, "./source").returncode == 0
    (module,) = sandbox.directory.glob("env/lib/*/site-packages/trainer.py")

    command = [*MPIRUN, sandbox.directory / "env/bin/trainer"]
    result = sandbox.guard(*command, stack=efa, env={"PYTHONPATH": module.parent})
    assert_blamed(sandbox, result, module, [0, 1])


def test_a_libfabric_opened_with_deepbind_is_still_seen(sandbox, efa):
    job = sandbox.script("start_fabric(sys.argv[1], os.RTLD_DEEPBIND)\nos.fork()  # blame")
    result = sandbox.guard(PYTHON, job, "libfabric.so.1", stack=efa, env={"RANK": 0})
    assert result.stderr.index(OUR_HEADLINE) < result.stderr.index(LIBRARY_TEXT)
    assert_blamed(sandbox, result, job, [0])


@pytest.mark.mpi
def test_the_examples(sandbox, efa):
    examples = REPOSITORY / "examples"
    result = sandbox.run(FORKGUARD, "run", "-v", PYTHON, examples / "who_forks.py")
    assert (result.returncode, result.stdout) == (0, "sum of squares: 285\n")
    assert "2 forks; through multiprocessing > os.fork" in result.stderr

    result = sandbox.run(*efa, FORKGUARD, "run", PYTHON, examples / "efa_abort.py")
    assert LIBRARY_TEXT in result.stderr
    assert f"efa_abort.py:{line_of(examples / 'efa_abort.py', 'Pool')} in main" in result.stderr
