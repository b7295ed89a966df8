"""A child that opens a parallel region on the real libgomp."""

import shutil
import signal
import subprocess

import pytest
from support import DATA, PYTHON, line_of, wait_until
from support.hung_jobs import has_ended_well, lines_of, marked_lines, start_logged, write_job

JOB = """
    library = ctypes.CDLL(sys.argv[1])
    library.sum_by_shares(3)  # armed
    %s
    def work():
        print(%s)  # tripped
    in_child(work)
"""
DOOMED = JOB % ("", "library.sum_by_shares(3)")
ON_A_NEW_THREAD = (
    "concurrent.futures.ThreadPoolExecutor().submit(library.sum_by_shares, 3).result()"
)


@pytest.fixture
def library(build):
    return build("openmp.c", "libregions.so", "-shared", "-fPIC", "-fopenmp")


def test_the_child_hangs_without_forkguard(sandbox, library):
    with pytest.raises(subprocess.TimeoutExpired):
        sandbox.run(PYTHON, write_job(sandbox, "job", DOOMED), library, timeout=2)


@pytest.mark.parametrize("call", ["sum_by_shares", "dynamic_loop", "sections"])
def test_it_is_reported_at_the_call(sandbox, library, call):
    job = write_job(sandbox, "job", JOB % ("", f"library.{call}(2)"))
    _, output = start_logged(sandbox, *sandbox.guarded(), PYTHON, job, library)
    wait_until(lambda: "forkguard report" in output())
    finding = sandbox.finding()
    assert (finding["runtime"], finding["severity"]) == ("OpenMP", "error")
    assert lines_of(finding) == marked_lines(job)
    assert f"OpenMP started 2 threads at job.py:{line_of(job, '# armed')}." in output()


@pytest.mark.parametrize(("mode", "status"), [("raise", 1), ("abort", -signal.SIGABRT)])
def test_raise_and_abort_end_the_child(sandbox, library, mode, status):
    job = write_job(sandbox, "job", DOOMED)
    job.write_text(job.read_text().replace("child.exitcode != 0", "print(child.exitcode)"))
    result = sandbox.guard(PYTHON, job, library, mode=mode)
    assert result.stdout == f"{status}\n"
    assert "forkguard: ended a forked child that would wait" in result.stderr
    assert sandbox.finding()["severity"] == "error"


@pytest.mark.parametrize("before", ["", "import forkguard; forkguard.install(mode='fix')"])
def test_fix_keeps_the_team_whole_however_forkguard_was_started(sandbox, library, before):
    job = write_job(sandbox, "job", JOB % (before, "library.sum_by_shares(3), library.sections(2)"))
    guard = [] if before else sandbox.guarded("fix")
    result = sandbox.run(*guard, PYTHON, job, library, env={"FORKGUARD_OUT": sandbox.out})
    assert (result.returncode, result.stdout) == (0, "6 3\n")
    finding = sandbox.finding()
    assert (finding["severity"], finding["action"]) == ("warning", "renewed")


def test_a_grandchild_inherits_the_dead_pool(sandbox, library):
    job = write_job(
        sandbox, "job", JOB % ("", "os.fork() and os.wait()[1] or library.sum_by_shares(3)")
    )
    result = sandbox.guard(PYTHON, job, library, mode="fix")
    assert result.stdout.split() == ["6", "6"]


@pytest.mark.parametrize(
    ("before", "in_child", "printed"),
    [
        ("", "library.sum_by_shares(1)", "1"),
        ("", "library.omp_set_num_threads(1) * 0 + library.sum_by_shares(0)", "1"),
        ("", "library.nested(3)", "6"),
        ("", ON_A_NEW_THREAD, "6"),
        ("library.omp_pause_resource_all(1)", "library.sum_by_shares(3)", "6"),
    ],
)
def test_a_child_that_does_not_need_the_pool_is_left_alone(
    sandbox, library, before, in_child, printed
):
    result = sandbox.guard(
        PYTHON,
        "-Wignore",
        write_job(sandbox, "job", JOB % (before, in_child)),
        library,
        mode="raise",
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{printed}\n", "")


@pytest.mark.parametrize("install", ["", "import forkguard; forkguard.install(mode='raise')"])
def test_a_pool_of_another_thread_is_harmless(sandbox, library, install):
    body = f"""
        library = ctypes.CDLL(sys.argv[1])
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(library.sum_by_shares, 3).result()
        {install}
        in_child(lambda: library.sum_by_shares(3))
    """
    job = write_job(sandbox, "job", body)
    result = sandbox.run(
        *([] if install else sandbox.guarded("raise")), PYTHON, "-Wignore", job, library
    )
    assert (has_ended_well(job), result.stderr) == (True, "")


def test_each_copy_of_libgomp_has_its_own_pool(sandbox, library):
    """Wheels rename their copy, as this does."""
    system = subprocess.check_output(["cc", "-print-file-name=libgomp.so.1"], text=True).strip()
    for source, name in ((system, "libgomq.so.1"), (library, "libother.so")):
        copy = shutil.copy(source, sandbox.directory / name)
        copy.write_bytes(copy.read_bytes().replace(b"libgomp.so.1\0", b"libgomq.so.1\0"))
    before = "other = ctypes.CDLL('./libother.so', os.RTLD_DEEPBIND)"
    job = write_job(
        sandbox,
        "job",
        JOB % (before, "other.sum_by_shares(3), flush=True); library.sum_by_shares(3"),
    )
    result = sandbox.guard(PYTHON, job, library, mode="raise", env={"LD_LIBRARY_PATH": "."})
    assert result.stdout == "6\n"
    assert sandbox.finding()["runtime"] == "OpenMP"


def test_a_c_program_gets_its_lines_and_its_cure(sandbox, build):
    program, source = build("openmp.c", "program", "-g", "-fopenmp"), DATA / "native/openmp.c"
    assert sandbox.guard(program, mode="fix").returncode == 0
    region = line_of(source, "* region *")
    assert lines_of(sandbox.finding()) == [region, line_of(source), region]
