"""The Python API, each test in a process of its own."""

import json

import pytest
from jupyter_client.manager import KernelManager
from support import FORKGUARD, LIBRARY_TEXT, PYTHON, START_FABRIC, place, where

TRY_FORK = """
import forkguard
def try_fork():
    try:
        reap(os.fork())
    except forkguard.UnsafeForkError:
        return "refused"
    return "forked"
"""


def test_install_is_idempotent_and_uninstall_stops_it(sandbox):
    job = sandbox.script("""
        import forkguard
        assert forkguard.events() == []
        forkguard.uninstall()
        forkguard.install()
        forkguard.install()
        for _ in range(2):
            reap(os.fork())  # blame
        forkguard.uninstall()
        reap(os.fork())
        (event,) = forkguard.events()
        print(event.where.line, event.verdict, event.action, event.count, event.rank)
        assert "LD_PRELOAD" not in os.environ
    """)
    result = sandbox.run(PYTHON, job)
    assert (result.stdout, result.stderr) == (f"{place(job)[1]} safe logged 2 None\n", "")
    report = sandbox.report("-v")
    assert [(where(fork), fork["count"]) for fork in report["forks"]] == [(place(job), 2)]


def test_a_second_install_keeps_the_mode_and_uninstall_brings_the_abort_back(sandbox, efa):
    job = sandbox.script(
        TRY_FORK
        + "start_fabric()\nforkguard.install(mode='raise')\nforkguard.install()\n"
        + "print(try_fork())\nforkguard.uninstall()\ntry_fork()"
    )
    result = sandbox.run(*efa, PYTHON, job)
    assert result.stdout == "refused\n"
    assert LIBRARY_TEXT in result.stderr
    assert "this fork will abort" not in result.stderr


def test_guard_as_a_block_and_as_a_decorator(sandbox, efa):
    job = sandbox.script(
        TRY_FORK
        + """
import asyncio
start_fabric()
with forkguard.guard(mode="raise"):
    with forkguard.guard(mode="log"):
        pass
    print(try_fork())
print(forkguard.guard("raise")(try_fork)())
@forkguard.guard(mode="raise")
async def later():
    await asyncio.sleep(0)
    return try_fork()
@forkguard.guard(mode="raise")
def batches():
    yield try_fork()
print(asyncio.run(later()), *batches())
assert forkguard.guard(try_fork).__name__ == "try_fork"
try_fork()
"""
    )
    result = sandbox.run(*efa, PYTHON, job)
    assert result.stdout.split() == ["refused"] * 4
    assert LIBRARY_TEXT in result.stderr, "outside the blocks nothing is guarded"
    (run,) = sandbox.default_runs.iterdir()
    assert len(list(run.glob("*.jsonl"))) == 1


def test_allow_accepts_the_forks_of_its_own_thread(sandbox, efa):
    job = sandbox.script(
        TRY_FORK
        + """
from concurrent.futures import ThreadPoolExecutor
start_fabric()
with forkguard.allow():
    print(ThreadPoolExecutor().submit(try_fork).result())
print(try_fork())
with forkguard.allow():
    os.fork()  # blame
"""
    )
    result = sandbox.guard(PYTHON, job, mode="raise", stack=efa)
    assert result.stdout.split() == ["refused", "refused"]
    assert LIBRARY_TEXT in result.stderr
    report = sandbox.report()
    assert [finding["action"] for finding in report["findings"]] == ["refused"]
    accepted = report["forks"][-1]
    assert (where(accepted), accepted["verdict"], accepted["action"]) == (
        place(job),
        "will-abort",
        "allowed",
    )


def test_check_needs_no_install_and_keeps_no_records(sandbox, efa):
    job = sandbox.script("""
        import forkguard, json
        before = forkguard.check()
        start_fabric()
        after = forkguard.check()
        print(json.dumps([before.verdict, after.verdict, after.problem, after.evidence[0]]))
    """)
    *verdicts, evidence = json.loads(sandbox.run(*efa, PYTHON, job).stdout)
    assert verdicts == ["safe", "will-abort", "efa-fork-abort"]
    assert "libfabric 1.11.0" in evidence
    assert not sandbox.default_runs.exists()


def test_install_under_run_overrides_the_mode_and_joins_the_run(sandbox, efa):
    job = sandbox.script(
        TRY_FORK + "forkguard.install(mode='raise')\nstart_fabric()\nprint(try_fork())"
    )
    result = sandbox.guard(PYTHON, job, stack=efa)
    assert (result.returncode, result.stdout) == (0, "refused\n")
    assert (sandbox.finding()["count"], sandbox.report()["coverage"]["processes"]) == (1, 1)


def test_a_spawned_worker_that_installs_again_joins_the_run(sandbox):
    job = sandbox.script("""
        import forkguard, multiprocessing
        forkguard.install()
        if __name__ == "__main__":
            worker = multiprocessing.get_context("spawn").Process(target=print)
            worker.start()
            worker.join()
    """)
    assert sandbox.run(PYTHON, job).returncode == 0
    assert sandbox.report("-v")["coverage"]["processes"] == 2


def test_verbose_prints_each_safe_call_site_once(sandbox):
    job = sandbox.script("for _ in range(3): reap(os.fork())  # blame")
    result = sandbox.run(FORKGUARD, "run", "-v", PYTHON, job, env={"RANK": 4})
    line = f"forkguard[4]: safe fork at job.py:{place(job)[1]} in <module>, through os.fork\n"
    stack = f'forkguard[4]:   stack    File "{job}", line {place(job)[1]}, in <module>\n'
    assert result.stderr == line + stack


def test_a_bad_argument_is_a_value_error(sandbox):
    script = (
        "import forkguard\ntry: forkguard.install(mode='rais')\nexcept ValueError as e: print(e)"
    )
    assert sandbox.run(PYTHON, "-c", script).stdout.startswith("mode: 'rais' is unknown")


@pytest.mark.parametrize(
    "fake_system",
    ["sys.platform = 'darwin'", "os.uname = lambda: os.uname_result(['', '', '', '', 'ppc64le'])"],
)
@pytest.mark.parametrize("warnings", ["-Wdefault", "-Werror"])
def test_on_an_unsupported_system_install_warns_once_and_does_nothing(
    sandbox, fake_system, warnings
):
    job = sandbox.script(f"""
        {fake_system}
        import forkguard
        forkguard.install()
        with forkguard.guard(mode="raise"), forkguard.allow():
            reap(os.fork())
        forkguard.uninstall()
        print(forkguard.check().verdict, forkguard.events())
    """)
    result = sandbox.run(PYTHON, warnings, job)
    assert (result.returncode, result.stdout) == (0, "unknown []\n")
    assert result.stderr.count("forkguard is off: it needs Linux") == 1
    assert not sandbox.default_runs.exists()


def test_in_a_notebook_kernel(sandbox, efa):
    environment = json.loads(
        sandbox.run(*efa, PYTHON, "-c", "import json, os; print(json.dumps({**os.environ}))").stdout
    )
    manager = KernelManager(ip="127.0.0.1", connection_file=str(sandbox.directory / "kernel.json"))
    manager.start_kernel(env=environment, cwd=sandbox.directory)
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(60)

        def cell(source):
            return client.execute_interactive(source, timeout=60)["content"]

        cell(START_FABRIC + "start_fabric()")
        cell(f"import forkguard; forkguard.install(mode='raise', out={str(sandbox.out)!r})")
        failure = cell("import multiprocessing\n\nmultiprocessing.get_context('fork').Pool(2)")
        assert failure["ename"] == "UnsafeForkError"
        assert "libfabric 1.11.0" in failure["evalue"]
        assert cell("assert len(forkguard.events()) == 1")["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert sandbox.finding()["where"]["line"] == 3
    assert "ipykernel_" in sandbox.finding()["where"]["file"]


def test_guards_that_overlap_hold_until_the_last_one_ends(sandbox, efa):
    job = sandbox.script(
        TRY_FORK
        + """
start_fabric()
first, second = forkguard.guard(mode="raise"), forkguard.guard(mode="raise")
first.__enter__(), second.__enter__()
first.__exit__()
print(try_fork())
second.__exit__()
try_fork()
"""
    )
    result = sandbox.run(*efa, PYTHON, job)
    assert result.stdout == "refused\n"
    assert LIBRARY_TEXT in result.stderr
