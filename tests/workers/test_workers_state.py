"""A worker of the server finds what a forked one does, or stops with NotCarriedError."""

import shutil

import pytest
from support import IMPORTABLE, JOBS, PYTHON, PYTHON_VERSIONS, python
from test_workers import FIRST_USE, RUN

PROBES = JOBS / "worker_state"


def served(sandbox, efa, *command, **options):
    environment = {"PYTHONPATH": sandbox.directory / "site-packages"}
    guarded = sandbox.guarded_with("--workers", "server")
    return sandbox.run(*efa, *guarded, *command, env=environment, **options)


def compare_with_fork(sandbox, efa, interpreter, job, moment):
    """The server starts at that moment of the job: see start_server() in probing.py."""
    shutil.copytree(PROBES, sandbox.directory / "job")
    libraries = sandbox.directory / "site-packages"
    libraries.mkdir()
    (sandbox.directory / "job/gadgets.py").rename(libraries / "gadgets.py")
    command = [interpreter, f"job/{job}.py", *([] if efa else ["no-fabric", moment])]
    forked = sandbox.run(*command, env={"PYTHONPATH": libraries})
    assert forked.returncode == 0
    assert "FAILED" not in forked.stdout

    if moment == "spawned":
        environment = {"PYTHONPATH": f"{libraries}:{IMPORTABLE['PYTHONPATH']}"}
        result = sandbox.run(*efa, *command, "after-import", moment, env=environment)
        assert "starts after the fabric" in result.stderr
    else:
        result = served(sandbox, efa, *command, moment)

    assert FIRST_USE in result.stderr
    assert result.stdout.splitlines() == forked.stdout.splitlines()
    assert (result.returncode, "Traceback" in result.stderr) == (0, False)


@pytest.mark.parametrize(
    ("version", "moment"),
    [
        *((version, "before-import") for version in PYTHON_VERSIONS),
        ("3.11", "after-import"),
        ("3.14", "after-import"),
        ("3.11", "spawned"),
    ],
)
@pytest.mark.pythons
def test_changes_to_libraries_are_carried(sandbox, efa, version, moment):
    compare_with_fork(sandbox, efa, python(version), "libraries", moment)


@pytest.mark.parametrize(
    ("version", "moment"),
    [*((version, "after-import") for version in PYTHON_VERSIONS), ("3.11", "spawned")],
)
@pytest.mark.pythons
def test_hooks_files_buffers_and_objects_are_carried(sandbox, efa, version, moment):
    compare_with_fork(sandbox, efa, python(version), "objects", moment)


@pytest.mark.parametrize(
    ("job", "moment"),
    [("libraries", "before-import"), ("libraries", "after-import"), ("objects", "after-import")],
)
def test_state_is_carried_with_no_fabric(sandbox, job, moment):
    compare_with_fork(sandbox, [], PYTHON, job, moment)


@pytest.mark.parametrize("moment", ["before-import", "after-import"])
@pytest.mark.torch
def test_numpy_and_torch_are_carried(sandbox, efa, moment):
    compare_with_fork(sandbox, efa, PYTHON, "arrays", moment)


def test_a_lambda_that_dill_sends_later_finds_its_globals(sandbox, efa):
    """As datasets.map(lambda ..., num_proc=2) does."""
    job = sandbox.script("""
        import multiprocess
        start_fabric()
        vocabulary, weights = {f"w{i}": i for i in range(1000)}, list(range(1000))
        steps = [lambda n: weights[n]]
        with multiprocess.Pool(1) as pool:
            print(pool.map(lambda word: vocabulary[word], ["w3"]), pool.map(steps[0], [4]))
    """)
    assert served(sandbox, efa, PYTHON, job).stdout == "[3] [4]\n"


def test_what_a_library_holds_and_cannot_be_carried_is_refused_on_use(sandbox, efa):
    sandbox.write("site-packages/store.py", "CONNECTION = None\nROWS = (n for n in range(3))")
    job = sandbox.script(
        RUN
        + """
    import gzip, sqlite3, store
    start_fabric()
    store.CONNECTION = sqlite3.connect(":memory:")
    next(store.ROWS)
    with gzip.open("rows.gz", "wt") as file:
        file.write("a\\nb\\n")
    rows = gzip.open("rows.gz", "rt")
    rows.readline()
    print(run(lambda: print(isinstance(store.CONNECTION, sqlite3.Connection))))
    print(run(lambda: store.CONNECTION.cursor()), run(lambda: list(store.ROWS)), run(list, rows))
    """
    )
    result = served(sandbox, efa, PYTHON, job)

    assert result.stdout == "True\n0\n1 1 1\n"
    assert result.stderr.count("forkguard.NotCarriedError: forkguard cannot carry") == 3


def test_output_to_a_stream_that_cannot_be_carried_goes_nowhere_else(sandbox, efa):
    job = sandbox.script(
        RUN
        + """
    import contextlib, gzip
    start_fabric()
    with gzip.open("log.gz", "wt") as log, contextlib.redirect_stdout(log):
        codes = run(len, ""), run(print, "row")
    print(*codes)
    """
    )
    result = served(sandbox, efa, PYTHON, job)

    assert result.stdout == "0 1\n"
    assert "cannot carry __main__.log" in result.stderr


def test_a_tests_patches_reach_its_workers(sandbox, efa):
    sandbox.script(
        """
        import json, logging, multiprocessing
        start_fabric()
        def work():
            logging.warning("logged"), print("printed")
            return json.dumps(1)
        def test_pool(monkeypatch, capsys):
            monkeypatch.setattr(json, "dumps", lambda _: "patched")
            with multiprocessing.Pool(1) as pool:
                assert pool.apply(work) == "patched"
        """,
        "test_job.py",
    )
    assert "1 passed" in served(sandbox, efa, PYTHON, "-m", "pytest", "test_job.py").stdout


def test_a_worker_of_a_spawned_server_can_import_under_pytest(sandbox, efa):
    sandbox.write("late.py", "VALUE = 3")
    sandbox.script(
        """
        import forkguard, multiprocessing
        start_fabric()
        def work():
            import late
            return late.VALUE
        @forkguard.guard(workers="server", out="records")
        def test_pool():
            with multiprocessing.Pool(1) as pool:
                assert pool.apply(work) == 3
        """,
        "test_job.py",
    )
    assert "1 passed" in sandbox.run(*efa, PYTHON, "-m", "pytest", "test_job.py").stdout


def test_a_handler_for_every_error_does_not_hide_a_refusal(sandbox, efa):
    job = sandbox.script(
        RUN
        + """
    import forkguard
    start_fabric()
    numbers = (n for n in range(3))
    def skip_bad_samples(_=None):
        for _ in range(3):
            try:
                print(next(numbers))
            except Exception:
                continue
    def fall_back():
        try:
            next(numbers)
        except forkguard.NotCarriedError:
            print("made again")
    print(run(skip_bad_samples), run(fall_back))
    with multiprocessing.Pool(1) as pool:
        try:
            pool.apply(skip_bad_samples)
        except forkguard.NotCarriedError:
            print("refused", pool.apply(abs, [-1]))
    """
    )
    result = served(sandbox, efa, PYTHON, job)

    assert result.stdout == "made again\n1 0\nrefused 1\n"
    assert "cannot carry __main__.numbers" in result.stderr


def test_a_fork_hook_that_uses_a_placeholder_stops_the_worker(sandbox, efa):
    job = sandbox.script(
        RUN
        + """
    start_fabric()
    seeds = (n for n in range(3))
    os.register_at_fork(after_in_child=lambda: next(seeds))
    run(print, "started")
    """
    )
    result = served(sandbox, efa, PYTHON, job)

    assert (result.returncode, result.stdout) == (1, "")
    assert "cannot carry __main__.seeds" in result.stderr


@pytest.mark.parametrize(
    ("seed", "output"), [("random", "True\n0 1\n"), ("1", "True\nTrue\n0 0\n")]
)
def test_a_spawned_server_refuses_a_string_hash_that_would_differ(sandbox, efa, seed, output):
    job = sandbox.script(
        RUN
        + """
    import forkguard
    start_fabric()
    forkguard.install(workers="server", out="records")
    class Key(str):
        def __hash__(self): return hash(str(self))
    shard, table = hash("name"), {Key("a"): 1}
    print(run(lambda: print(Key("a") in table)), run(lambda: print(hash("name") == shard)))
    """
    )
    result = sandbox.run(*efa, PYTHON, job, env={"PYTHONHASHSEED": seed})

    assert result.stdout == output
    assert ("cannot carry hash() of a string" in result.stderr) == (seed == "random")


@pytest.mark.parametrize(
    "at_import", ["start_fabric()", "os._exit(1) if 'COPY' in os.environ else 0"]
)
def test_a_library_that_the_server_cannot_import_is_left_out(sandbox, efa, at_import):
    sandbox.script(f"{at_import}\nos.environ['COPY'] = ''\nSIZE = 2", "site-packages/network.py")
    job = sandbox.script(
        RUN
        + """
    start_fabric()
    import network
    print(run(print, "served"), run(lambda: network.SIZE + 1))
    """
    )
    result = served(sandbox, efa, PYTHON, job)

    assert result.stdout == "served\n0 1\n"
    assert "cannot carry network.SIZE" in result.stderr


def test_an_installed_script_without_a_main_guard_runs_once(sandbox, efa):
    sandbox.script(
        RUN
        + """
    with open("runs", "a") as file:
        file.write("ran\\n")
    SIZE = 2
    run(lambda: print(SIZE))
    """,
        "site-packages/trainer.py",
    )
    result = served(sandbox, efa, PYTHON, sandbox.script("start_fabric()\nimport trainer"))

    assert (result.stdout, (sandbox.directory / "runs").read_text()) == ("2\n", "ran\n")
