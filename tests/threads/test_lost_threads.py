"""The verdict at a fork: which threads are lost, whose they are, and where they started."""

import json

import pytest
from support import FORKGUARD, PYTHON, line_of, python, where
from support.hung_jobs import write_job
from support.pythons import OLD_PYTHON_VERSIONS, PYTHON_VERSIONS, each_python

FORK = """
    if os.fork() == 0:
        os._exit(0)
    os.wait()
"""

THREADS = """
    def upload(is_running):
        is_running.set()
        time.sleep(60)
    is_running = threading.Event()
    threading.Thread(target=upload, args=(is_running,), daemon=True).start()  # own
    is_running.wait()
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(int).result()  # executor
"""


def only_fork(sandbox):
    report = sandbox.report()
    assert report["findings"] == []
    (fork,) = report["forks"]
    return fork


def lost(fork):
    return [
        (each["runtime"], each["target"], each["count"], where(each) and where(each)[1])
        for each in fork["lost_threads"]
    ]


@pytest.fixture
def pool_library(build):
    return lambda *flags: build("thread_pool.cpp", "libpool.so", "-shared", "-fPIC", *flags)


@each_python([*OLD_PYTHON_VERSIONS, *PYTHON_VERSIONS])
def test_a_python_thread_is_named_by_its_target_or_its_executor(sandbox, version):
    job = write_job(sandbox, "job", THREADS + FORK)
    result = sandbox.guard(python(version), "-Wignore", job)
    assert (result.returncode, result.stderr) == (0, "")
    fork = only_fork(sandbox)
    assert fork["verdict"] == "child-may-hang"
    assert sorted(lost(fork)) == [
        ("ThreadPoolExecutor", None, 1, line_of(job, "# executor")),
        ("threading", "upload", 1, line_of(job, "# own")),
    ]


@pytest.mark.parametrize("mode", ["raise", "abort", "spawn", "fix"])
def test_no_mode_stops_or_mentions_such_a_fork(sandbox, mode):
    result = sandbox.guard(PYTHON, "-Wignore", write_job(sandbox, "job", THREADS + FORK), mode=mode)
    assert (result.returncode, result.stderr) == (0, "")
    assert only_fork(sandbox)["action"] == "logged"


def test_verbose_output_says_what_the_child_must_not_use(sandbox):
    job = write_job(sandbox, "job", THREADS + FORK)
    said = f"started 1 thread at job.py:{line_of(job, '# executor')}. The child must not use it."
    summary = sandbox.run(FORKGUARD, "run", "-v", PYTHON, job).stderr
    assert "child-may-hang: job.py:" in summary
    assert said in summary
    sandbox.write(
        "job.py",
        job.read_text().replace(
            "import", "import forkguard; forkguard.install(verbose=True); import", 1
        ),
    )
    live = sandbox.run(PYTHON, job).stderr
    assert "child-may-hang fork at job.py:" in live
    assert said in live


def test_a_fork_right_after_a_join_is_safe(sandbox):
    body = """
        for _ in range(300):
            thread = threading.Thread(target=int)
            thread.start()
            thread.join()
            if os.fork() == 0:
                os._exit(0)
            os.wait()
    """
    sandbox.guard(PYTHON, write_job(sandbox, "job", body))
    assert (only_fork(sandbox)["verdict"], only_fork(sandbox)["count"]) == ("safe", 300)


def test_a_fork_by_another_thread_loses_the_main_one_and_so_does_its_childs_fork(sandbox):
    body = """
        def fork(depth):
            if os.fork() == 0:
                if depth:
                    fork(depth - 1)
                os._exit(0)
            os.wait()
        thread = threading.Thread(target=fork, args=(1,))
        thread.start()
        thread.join()
    """
    sandbox.guard(PYTHON, write_job(sandbox, "job", body))
    assert [
        [each["values"]["thread"] for each in fork["lost_threads"]]
        for fork in sandbox.records("fork")
    ] == [["The main thread"]] * 2


@pytest.mark.cxx
def test_a_std_thread_belongs_to_the_library_that_made_it(sandbox, pool_library):
    job = write_job(
        sandbox, "job", "\n    ctypes.CDLL(sys.argv[1]).pool_request(0)  # armed" + FORK
    )
    sandbox.guard(PYTHON, job, pool_library())
    assert lost(only_fork(sandbox)) == [("libpool.so", None, 1, line_of(job, "# armed"))]


@pytest.mark.cxx
def test_threads_that_a_fork_handler_stops_are_not_lost(sandbox, pool_library):
    job = write_job(sandbox, "job", "\n    ctypes.CDLL(sys.argv[1]).pool_request(0)" + FORK)
    sandbox.guard(PYTHON, job, pool_library("-DSTOPS_AT_FORK"))
    assert only_fork(sandbox)["verdict"] == "safe"


@pytest.mark.cxx
def test_check_finds_the_threads_from_before_it_without_install(sandbox, pool_library):
    body = """
    ctypes.CDLL(sys.argv[1]).pool_request(0)
    import forkguard, json
    now = forkguard.check()
    print(json.dumps([now.verdict, sorted(each[:4] for each in now.lost_threads), now.evidence]))
    """
    job = write_job(sandbox, "job", THREADS + body)
    verdict, threads, evidence = json.loads(sandbox.run(PYTHON, job, pool_library()).stdout)
    assert verdict == "child-may-hang"
    assert threads == [
        ["ThreadPoolExecutor", 1, None, None],
        ["libpool.so", 1, None, None],
        ["threading", 1, "upload", None],
    ]
    assert (
        "libpool.so started 1 thread before the fork. The child must not use libpool.so."
        in evidence
    )


def test_a_thread_from_before_install_stops_counting_when_it_ends(sandbox):
    body = """
        may_end = threading.Event()
        thread = threading.Thread(target=may_end.wait)
        thread.start()
        import forkguard
        forkguard.install()
        print(forkguard.check().verdict)
        may_end.set()
        thread.join()
        print(forkguard.check().verdict)
    """
    printed = sandbox.run(PYTHON, write_job(sandbox, "job", body)).stdout
    assert printed.split() == ["child-may-hang", "safe"]


def test_more_lines_than_the_table_holds_still_arm_the_fork(sandbox):
    start = "    threading.Thread(target=time.sleep, args=(60,), daemon=True).start()\n"
    sandbox.guard(PYTHON, write_job(sandbox, "job", start * 400 + FORK))
    assert only_fork(sandbox)["verdict"] == "child-may-hang"


def test_the_watchdog_is_no_thread_of_the_jobs(sandbox):
    sandbox.run(*sandbox.guarded_with("--watch"), PYTHON, write_job(sandbox, "job", FORK))
    assert only_fork(sandbox)["verdict"] == "safe"
