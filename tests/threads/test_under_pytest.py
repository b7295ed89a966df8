"""Under pytest --forkguard, a test whose child is doomed fails and does not hang."""

import subprocess
from xml.etree import ElementTree

import pytest
from support import PYTHON, line_of
from support.hung_jobs import write_job

pytestmark = pytest.mark.long

PYTEST = [PYTHON, "-m", "pytest", "-pno:cacheprovider", "-pno:hypothesispytest"]
OPENMP = """
    def test_openmp():
        library = ctypes.CDLL(os.environ["REGIONS"])
        library.sum_by_shares(2)
        if (child := os.fork()) == 0:
            library.sum_by_shares(2)  # in test_openmp
            os._exit(0)
        os.waitpid(child, 0)
"""
SUITE = """
    import subprocess
    fork = multiprocessing.get_context("fork")
    pool = concurrent.futures.ThreadPoolExecutor(1)

    def use_pool():
        pool.submit(int).result()  # in test_pool

    def test_pool():
        use_pool()
        time.sleep(0.2)
        with fork.Pool(1) as workers:
            workers.apply(use_pool)

    def test_healthy():
        with fork.Pool(1) as workers:
            workers.apply(time.sleep, [12 * ("PYTEST_XDIST_WORKER" in os.environ)])

    def test_process():
        lock = held_by_a_thread(threading.Lock())
        in_child(lambda: lock.acquire())  # in test_process

    def test_program():
        subprocess.run([sys.executable, "program.py"])
"""
PROGRAM = """
    lock = held_by_a_thread(threading.Lock())
    in_child(lambda: lock.acquire())  # in test_program
"""


@pytest.fixture
def run_pytest(sandbox, build):
    library = build("openmp.c", "libregions.so", "-shared", "-fPIC", "-fopenmp")

    def run(*words, before=(), timeout=70):
        """Return the status, and the text of each test that failed."""
        words = *before, *PYTEST, "--junitxml=results.xml", *words
        status = sandbox.run(*words, timeout=timeout, env={"REGIONS": library}).returncode
        cases = ElementTree.parse(sandbox.directory / "results.xml").iter("testcase")
        return status, {case.get("name"): child.text for case in cases for child in case}

    return run


def test_without_the_flag_the_session_hangs(sandbox, run_pytest):
    write_job(sandbox, "test_it", OPENMP)
    with pytest.raises(subprocess.TimeoutExpired):
        run_pytest(timeout=4)


@pytest.mark.parametrize(
    ("option", "is_under_run"), [("-n0", False), ("-n4", False), ("-n4", True)]
)
def test_each_doomed_test_fails_with_the_childs_line_and_the_others_pass(
    sandbox, run_pytest, option, is_under_run
):
    suite, program = (
        write_job(sandbox, "test_it", SUITE + OPENMP),
        write_job(sandbox, "program", PROGRAM),
    )
    status, failures = run_pytest(
        "--forkguard", option, before=sandbox.guarded() if is_under_run else ()
    )
    assert (status, set(failures)) == (
        1,
        {"test_pool", "test_process", "test_program", "test_openmp"},
    )
    for name, text in failures.items():
        file = program if name == "test_program" else suite
        assert "fork-deadlock" in text
        assert f"child    {file.name}:{line_of(file, f'# in {name}')} in " in text


def test_a_doomed_child_that_its_test_gave_up_on_does_not_hold_up_the_exit(sandbox, run_pytest):
    write_job(sandbox, "test_it", OPENMP.replace("os.waitpid(child, 0)", "time.sleep(0.5)"))
    status, failures = run_pytest("--forkguard=log", "-s", timeout=30)
    assert (status, list(failures)) == (1, ["test_openmp"])


def test_fix_lets_the_test_pass(sandbox, run_pytest):
    write_job(sandbox, "test_it", OPENMP)
    assert run_pytest("--forkguard=fix") == (0, {})


def test_an_accepted_finding_fails_nothing(sandbox, run_pytest):
    write_job(sandbox, "test_it", OPENMP)
    assert run_pytest("--forkguard", f"--forkguard-out={sandbox.out}")[0] == 1
    sandbox.report(sandbox.out, "--write-baseline=known.json")
    assert run_pytest("--forkguard-baseline=known.json") == (0, {})
