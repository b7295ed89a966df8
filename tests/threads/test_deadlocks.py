"""Children that wait for lost threads, and their healthy twins, with the standard library alone."""

import json
import os
import signal
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from support import (
    DATA,
    FORKGUARD,
    PYTHON,
    REPOSITORY,
    Sandbox,
    line_of,
    processes_in_session,
    python,
    validate,
    wait_until,
)
from support.hung_jobs import (
    findings_by_file,
    has_ended_well,
    lines_of,
    marked_lines,
    side_by_side,
    stacks_of,
    start_logged,
    wait_for_findings,
    write_job,
)
from support.pythons import PYTHON_VERSIONS

LOCK = """
    lock = held_by_a_thread(threading.%s())
    def work():
        with lock:  # tripped
            pass
    in_child(work)
"""
EXECUTOR = """
    pool = concurrent.futures.ThreadPoolExecutor(1)
    pool.submit(int).result()  # armed
    time.sleep(0.2)
    in_child(lambda: pool.submit(int).result())  # tripped
"""

# Each job, with its runtime and the marker of the line that armed it.
DOOMED = {
    "lock": (LOCK % "Lock", "lock", "# holder"),
    "reentrant_lock": (LOCK % "RLock", "lock", "# holder"),
    "executor": (EXECUTOR, "ThreadPoolExecutor", "# armed"),
    "lock_beside_a_busy_thread": (
        """
        lock = held_by_a_thread(threading.Lock())
        def work():
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
            lock.acquire()  # tripped
        in_child(work)
        """,
        "lock",
        "# holder",
    ),
    "lock_in_a_thread_of_the_child": (
        """
        lock = held_by_a_thread(threading.Lock())
        def take():
            lock.acquire()  # tripped
        in_child(lambda: concurrent.futures.ThreadPoolExecutor().submit(take).result())
        """,
        "lock",
        "# holder",
    ),
    "thread_pool": (
        """
        import multiprocessing.pool
        pool = multiprocessing.pool.ThreadPool(1)  # armed
        in_child(lambda: pool.map(abs, [1]))  # tripped
        """,
        "multiprocessing pool",
        "# armed",
    ),
    "half_imported_module": (
        """
        with open("slow_module.py", "w") as file:
            file.write("import __main__, time; __main__.began.set(); time.sleep(3)")
        began = threading.Event()
        threading.Thread(target=__import__, args=("slow_module",)).start()  # armed
        began.wait()
        def work():
            import slow_module  # tripped
        in_child(work)
        """,
        "import",
        "# armed",
    ),
}

# Each child waits for longer than an observer needs, in a process that has lost a thread.
HEALTHY = {
    "event": """
        held_by_a_thread(threading.Lock())
        def work():
            due = threading.Event()
            after(11, due.set)
            due.wait()
        in_child(work)
    """,
    "own_lock": """
        held_by_a_thread(threading.Lock())
        def work():
            lock = threading.Lock()
            lock.acquire()
            after(11, lock.release)
            lock.acquire()
        in_child(work)
    """,
    "lock_that_was_free": """
        lock = held_by_a_thread(threading.Lock())
        with lock:
            held_by_a_thread(threading.Lock())
        def work():
            lock.acquire()
            threading.Timer(11, lock.release).start()
            lock.acquire()
        in_child(work)
    """,
    "shared_lock": """
        lock = multiprocessing.get_context("fork").Lock()
        lock.acquire()
        threading.Timer(11, lock.release).start()
        in_child(lock.acquire)
    """,
    "own_executor": """
        pool = concurrent.futures.ThreadPoolExecutor(1)
        pool.submit(int).result()
        in_child(lambda: concurrent.futures.ThreadPoolExecutor(2).submit(time.sleep, 11).result())
    """,
    "idle_worker_of_an_inherited_executor": """
        pool = concurrent.futures.ThreadPoolExecutor(2)
        pool.submit(time.sleep, 3)
        def work():
            pool.submit(int).result()
            due = threading.Event()
            after(11, due.set)
            due.wait()
        in_child(work)
    """,
}

# Each is reported, and then moves.
MOVING = {
    "gives_up_and_exits": """
        lock = held_by_a_thread(threading.Lock())
        in_child(lambda: lock.acquire(timeout=11))
    """,
    "gives_up_and_goes_on": """
        lock = held_by_a_thread(threading.Lock())
        in_child(lambda: (lock.acquire(timeout=11), time.sleep(600)))
    """,
}


@pytest.fixture(scope="module")
def hung(tmp_path_factory):
    """All those jobs under one `forkguard run`, and the doomed ones without it too."""
    sandbox, bare = (Sandbox(tmp_path_factory.mktemp(name)) for name in ("guarded", "bare"))
    bodies = {**{name: case[0] for name, case in DOOMED.items()}, **HEALTHY, **MOVING}
    jobs = {name: write_job(sandbox, name, body) for name, body in bodies.items()}
    bare_jobs = {name: write_job(bare, name, bodies[name]) for name in DOOMED}
    try:
        bare.start(*side_by_side(*bare_jobs.values()))
        _, output = start_logged(sandbox, *sandbox.guarded(), *side_by_side(*jobs.values()))
        wait_until(lambda: output().count("has moved again") == len(MOVING), 90)
        wait_until(lambda: all(has_ended_well(jobs[name]) for name in HEALTHY))
        yield SimpleNamespace(
            sandbox=sandbox,
            jobs=jobs,
            bare_jobs=bare_jobs,
            output=output(),
            findings=findings_by_file(sandbox),
        )
    finally:
        sandbox.close()
        bare.close()


@pytest.mark.parametrize("name", DOOMED)
def test_run_names_the_three_lines_while_the_child_hangs(hung, name):
    assert not has_ended_well(hung.bare_jobs[name])
    job, (_, runtime, armed) = hung.jobs[name], DOOMED[name]
    finding = hung.findings[str(job)]
    assert (finding["problem"], finding["severity"]) == ("fork-deadlock", "error")
    assert (finding["runtime"], lines_of(finding)) == (runtime, marked_lines(job, armed))
    assert f"  child    {job.name}:{line_of(job, '# tripped')} in " in hung.output


@pytest.mark.parametrize("name", HEALTHY)
def test_a_wait_alone_is_no_finding(hung, name):
    assert f"{name}.py" not in hung.output
    assert str(hung.jobs[name]) not in hung.findings


@pytest.mark.parametrize("name", MOVING)
def test_the_finding_is_withdrawn_when_the_child_moves(hung, name):
    assert f"  child    {name}.py:" in hung.output
    assert str(hung.jobs[name]) not in hung.findings
    assert len(hung.sandbox.records("withdrawn")) == len(MOVING)


def test_the_message_gives_the_cause_and_the_lasting_fix(hung):
    job = hung.jobs["executor"]
    armed, forked, tripped = marked_lines(job)
    assert f"""\
forkguard: error: a forked child waits for threads that only its parent has (fork-deadlock; 1 fork)
forkguard:   at       executor.py:{forked} in in_child    child.start()
forkguard:   child    executor.py:{tripped} in <lambda>    in_child(lambda: pool.submit(int).result())
forkguard:   why      ThreadPoolExecutor started 1 thread at executor.py:{armed}. A fork does not copy it.
forkguard:   fix      create the ThreadPoolExecutor in the child, and do not use the parent's there
""" in hung.output  # noqa: E501  # fmt: skip


def test_the_fork_server_is_advised_only_where_it_cures(hung, sandbox):
    for name, is_cured in ("lock", True), ("executor", False):
        job = write_job(sandbox, name, DOOMED[name][0])
        sandbox.run(*sandbox.guarded_with("--workers=server"), PYTHON, job)
        assert has_ended_well(job) == is_cured
        assert ("--workers server" in str(hung.findings[str(hung.jobs[name])]["fixes"])) == is_cured


def test_stacks_gives_the_same_cause(hung):
    document = stacks_of(hung.sandbox)
    validate(document, "stacks")
    causes = {s["where"]["file"]: s["deadlock"] for s in document["stacks"] if s["deadlock"]}
    for name in ("lock", "executor"):
        finding, cause = hung.findings[str(hung.jobs[name])], causes[str(hung.jobs[name])]
        assert cause == {key: finding[key] for key in cause}
    assert "(fork-deadlock)" in hung.sandbox.run(FORKGUARD, "stacks", hung.sandbox.out).stdout


@pytest.mark.parametrize("form", ["text", "markdown", "github", "junit", "sarif", "html"])
def test_every_format_has_the_childs_line(hung, form):
    result = hung.sandbox.run(FORKGUARD, "report", hung.sandbox.out, "--format", form)
    job = hung.jobs["executor"]
    assert result.returncode == 1
    assert "fork-deadlock" in result.stdout
    assert f"executor.py:{line_of(job, '# tripped')}" in result.stdout
    if form == "junit":
        assert ElementTree.fromstring(result.stdout).findall(".//failure")
    if form == "html":
        armed = f"executor.py:{line_of(job, '# armed')}"
        assert f"<span>ThreadPoolExecutor starts</span> at <code>{armed}</code>" in result.stdout


def test_explain_reads_the_message_back(hung):
    log = hung.sandbox.write("job.log", hung.output)
    result = hung.sandbox.run(FORKGUARD, "explain", log, "--format=json")
    found = {each["where"]["file"]: each for each in json.loads(result.stdout)["findings"]}
    assert found["lock.py"]["problem"] == "fork-deadlock"
    assert found["lock.py"]["evidence"][1:] == hung.findings[str(hung.jobs["lock"])]["evidence"]


def test_a_baseline_and_an_allow_rule_accept_it(hung):
    sandbox, out = hung.sandbox, hung.sandbox.out
    accepted = [
        f["where"]["file"]
        for f in sandbox.report(out, "--allow=lock:work")["findings"]
        if f["accepted"]
    ]
    assert accepted == [str(hung.jobs["lock"])]
    sandbox.run(FORKGUARD, "report", out, "--write-baseline", "known.json")
    assert sandbox.run(FORKGUARD, "report", out, "--baseline", "known.json").returncode == 0


@pytest.mark.long
def test_the_watchdog_finds_it_without_run_or_ranks_and_it_outlasts_an_interrupt(sandbox):
    install = (
        f"\n    import forkguard; forkguard.install(out={str(sandbox.out)!r}, stall_after=600)"
    )
    job = write_job(sandbox, "job", install + LOCK % "Lock")
    process, output = start_logged(sandbox, PYTHON, job)
    wait_until(lambda: "forkguard report" in output())
    assert "(fork-deadlock; " in output()
    assert 'or forkguard.install(workers="server")' in output()
    os.killpg(process.pid, signal.SIGINT)
    wait_until(lambda: not processes_in_session(process.pid))
    assert lines_of(sandbox.finding()) == marked_lines(job, "# holder")


@pytest.mark.long
def test_run_and_a_watchdog_report_one_child_once(sandbox):
    job = write_job(sandbox, "job", EXECUTOR + "    # The child is ended from outside.\n")
    twin = write_job(sandbox, "twin", HEALTHY["event"])
    guard = sandbox.guarded_with("--stall-after=600")
    _, output = start_logged(sandbox, *guard, *side_by_side(job, twin))
    wait_until(lambda: has_ended_well(twin))
    assert output().count("(fork-deadlock") == 1
    assert sandbox.finding()["count"] == 1


@pytest.mark.cxx
def test_an_unknown_library_gets_a_warning_and_a_c_program_its_lines(sandbox, build):
    body = """
        pool = ctypes.CDLL(sys.argv[1])
        pool.pool_request(0)  # armed
        in_child(lambda: pool.pool_request(0))  # tripped
    """
    doomed, healthy = write_job(sandbox, "doomed", body), write_job(sandbox, "healthy", body)
    library = ("thread_pool.cpp", "libpool.so", "-shared", "-fPIC")
    program, source = (
        build("held_mutex.c", "program", "-g", "-pthread"),
        DATA / "native/held_mutex.c",
    )
    jobs = [PYTHON, doomed, build(*library)], [PYTHON, healthy, build(*library, "-DSTOPS_AT_FORK")]
    sandbox.start(*sandbox.guarded(), *side_by_side(*jobs, [program]))
    wait_for_findings(sandbox, 2)
    findings = findings_by_file(sandbox)
    assert (set(findings), has_ended_well(healthy)) == ({str(doomed), str(source)}, True)

    warning = findings[str(doomed)]
    assert (warning["severity"], warning["runtime"]) == ("warning", "libpool.so")
    assert "probably waits for threads of libpool.so" in warning["title"]
    assert lines_of(warning) == marked_lines(doomed)
    assert lines_of(findings[str(source)]) == [
        line_of(source, f"* {m} *") for m in ("armed", "blame", "tripped")
    ]


@pytest.mark.pythons
def test_every_python(sandbox):
    kinds = {"lock": LOCK % "Lock", "rlock": LOCK % "RLock", "executor": EXECUTOR}
    healthy = {name: HEALTHY[name] for name in ("event", "own_lock", "lock_that_was_free")}
    jobs = {
        (version, name): write_job(sandbox, f"{name}_{version}", body)
        for version in PYTHON_VERSIONS
        for name, body in {**kinds, **healthy}.items()
    }
    commands = [[python(version), job] for (version, _), job in jobs.items()]
    start_logged(sandbox, *sandbox.guarded(), *side_by_side(*commands))
    wait_until(
        lambda: all(has_ended_well(job) for key, job in jobs.items() if key[1] in healthy), 90
    )
    wait_for_findings(sandbox, len(PYTHON_VERSIONS) * len(kinds), 30)
    assert sandbox.records("withdrawn") == []
    assert {file: lines_of(found) for file, found in findings_by_file(sandbox).items()} == {
        str(job): marked_lines(job, "# armed" if name == "executor" else "# holder")
        for (_, name), job in jobs.items()
        if name in kinds
    }


@pytest.mark.long
def test_the_readmes_example_shows_a_finding_and_ends(sandbox):
    result = sandbox.guard(PYTHON, REPOSITORY / "examples/deadlock.py", cwd=REPOSITORY)
    shown = (REPOSITORY / "README.md").read_text().split("```text\n")[1].split("```")[0]
    assert result.returncode == 0
    assert shown in result.stderr
