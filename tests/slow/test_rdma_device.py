"""Verdicts against what really happens, on a Soft-RoCE device in a virtual machine.

Each kernel boots once and runs every case; the tests then read what the cases left.
"""

import itertools
import shlex
from typing import NamedTuple

import pytest
from support import (
    DATA,
    FORKGUARD,
    IMPORTABLE,
    JOBS,
    LIBRARY_TEXT,
    REPOSITORY,
    Sandbox,
    place,
    python,
    where,
)
from support.stacks import cached

VERBS_JOB = JOBS / "verbs_job.py"
FORK_SAFE = "RDMAV_FORK_SAFE=1"
CHILDREN = ["alive", "exec", "exec-late", "touch"]
TABLE = [
    *itertools.product(["", FORK_SAFE], ["anon", "thp", "hugetlb"], CHILDREN),
    ("", "heap", "neighbour"),
    (FORK_SAFE, "heap", "neighbour"),
    ("IBV_FORK_SAFE=1", "anon", "touch"),
    ("RDMAV_FORK_SAFE=0", "anon", "touch"),
    ("READ_ONLY_MR=1", "hugetlb", "alive"),
]
FIX_CASES = [case for case in TABLE if case[2] in ("touch", "neighbour")]


def truth(kernel, setting, memory, child):
    """Return what happens without forkguard, and the verdict that its row deserves."""
    if setting.endswith("FORK_SAFE=1"):
        return ("SEGV" if child in ("touch", "neighbour") else "ok"), "child-may-crash"
    if kernel == "5.10" and memory == "hugetlb":
        return ("ok" if child == "exec" else "STALE"), "unsafe"
    return "ok", "safe"


def outcome(output):
    if "child_end=SEGV" in output and "data=fresh" in output:
        return "SEGV"
    if "data=STALE" in output:
        return "STALE"
    is_whole = "data=fresh after_child_exit=fresh child_end=ok" in output
    return "ok" if is_whole else "refused" if "Operation not permitted" in output else output


class Case(NamedTuple):
    stdout: str
    stderr: str
    report: dict


class Machine:
    def __init__(self, kernel, directory):
        self.kernel, self._box = kernel, Sandbox(directory)
        self._script, self._names = ["echo 16 >/proc/sys/vm/nr_hugepages"], []
        # Starting `forkguard run` takes seconds under emulation, so most cases get its variables.
        variables = self._box.guard("env").stdout.splitlines()
        self._guard = [v for v in variables if v.startswith(("LD_PRELOAD", "PYTHONPATH", "FORKG"))]

    def shell(self, line):
        self._script.append(line)

    def add(self, name, *words, mode="log", settings=()):
        out = f"FORKGUARD_OUT={self._box.directory}/{len(self._names)}"
        guard = [*self._guard, f"FORKGUARD_MODE={mode}"] if mode else []
        command = shlex.join(map(str, ["env", *guard, out, *filter(None, settings), *words]))
        number = len(self._names)
        self.shell(f"mkdir {number}; timeout -s KILL 300 {command} >{number}.out 2>{number}.err")
        self._names.append(name)

    def boot(self):
        script = self._box.write("cases.sh", "\n".join([*self._script, "true"]))
        rig = [REPOSITORY / "scripts/rdma-vm", "--kernel", self.kernel, "--timeout", 800, "--"]
        assert self._box.run(*rig, "bash", script, timeout=900).returncode == 0

    def __getitem__(self, name):
        base = self._box.directory / str(self._names.index(name))
        stdout, stderr = (base.with_suffix(suffix).read_text() for suffix in (".out", ".err"))
        print(stdout, stderr)
        return Case(stdout, stderr, self._box.report(base) if any(base.iterdir()) else {})


def add_table(machine, fork_hazard):
    for case in TABLE:
        setting, *arguments = case
        machine.add(("log", case), fork_hazard, *arguments, settings=[setting])
        if truth(machine.kernel, *case)[0] != "ok":
            machine.add((None, case), fork_hazard, *arguments, mode=None, settings=[setting])
    for setting, *arguments in FIX_CASES:
        name = "fix", (setting, *arguments)
        machine.add(name, fork_hazard, *arguments, mode="fix", settings=[setting])
    for mode in ("raise", "abort"):
        machine.add(mode, fork_hazard, "anon", "touch", mode=mode, settings=[FORK_SAFE])
    machine.add("posix_spawn", fork_hazard, "hugetlb", "spawn", mode="abort")


def add_other_users_of_verbs(machine, forker):
    preload = ["sh", "-c", f'LD_PRELOAD=$LD_PRELOAD:{forker} exec "$@"', "sh"]
    pingpong = ["fi_pingpong", "-p", "verbs", "-e", "msg", "-d", "rxe0"]
    for setting in ("", FORK_SAFE):
        # The server registers memory once a client comes, and nothing shows when it listens.
        # The client has no short time limit: on a busy host, its end would kill the server.
        clients = f"while sleep 1; do {shlex.join(pingpong)} 192.0.2.1; done"
        machine.shell(f"timeout -s KILL 120 sh -c {shlex.quote(clients)} >/dev/null 2>&1 &")
        machine.add(("libfabric", setting), *preload, *pingpong, settings=[setting])
        machine.shell("kill -KILL -- -$!; wait")
    perftest = ["ucx_perftest", "-l", "-t", "ucp_put_bw", "-n", "100000000"]
    for support in "yn":
        settings = [f"UCX_IB_FORK_INIT={support}", "UCX_TLS=rc_verbs,ud_verbs"]
        machine.add(("UCX", support), *preload, *perftest, settings=settings)


def add_python_jobs(machine):
    job = [python("3.9"), VERBS_JOB]
    machine.add(
        "pyverbs",
        FORKGUARD,
        "run",
        "/usr/bin/python3",
        VERBS_JOB,
        "pyverbs",
        mode=None,
        settings=[FORK_SAFE],
    )
    machine.add("unrelated", *job, "unrelated_crashes")
    machine.add("missing environment", *job, "missing_environment", settings=[FORK_SAFE])
    importable = f"PYTHONPATH={IMPORTABLE['PYTHONPATH']}"
    machine.add("late", *job, "late_install", mode=None, settings=[FORK_SAFE, importable])
    machine.add("fix huge pages", *job, "huge_pages", mode="fix")
    machine.add(
        "server", FORKGUARD, "run", "--mode=fix", "--workers=server", *job, "huge_pages", mode=None
    )

    (library,) = cached("efa-stack").glob("usr/lib/*/libfabric.so.1")
    machine.add("tear down", *job, "tear_down_in_child", mode=None)
    for mode in (None, "fix"):
        settings = [f"LD_LIBRARY_PATH={library.parent}"]
        machine.add(("old libfabric", mode), *job, "old_libfabric", mode=mode, settings=settings)

    machine.shell("echo 1 >/proc/sys/vm/nr_hugepages")
    machine.add("no huge page", *job, "huge_pages")
    machine.shell("echo 2 >/proc/sys/vm/overcommit_memory")
    machine.add("overcommit", *job, "overcommit")


@pytest.fixture(scope="module", params=["5.10", "6.1"])
def machine(request, tmp_path_factory, build):
    cached(f"rdma-vm-{request.param}")
    machine = Machine(request.param, tmp_path_factory.mktemp("vm"))
    add_table(machine, build("fork_hazard.c", "fork_hazard", "-g", "-libverbs"))
    add_other_users_of_verbs(machine, build("fork_when_pinned.c", "forker.so", "-shared", "-fPIC"))
    add_python_jobs(machine)
    machine.boot()
    return machine


def summary(case):
    return [(finding["problem"], finding["severity"]) for finding in case.report["findings"]]


def verdicts(case):
    return [fork["verdict"] for fork in case.report["forks"]]


@pytest.mark.parametrize("row", TABLE, ids="-".join)
def test_the_outcome_and_the_verdict(machine, row):
    happens, verdict = truth(machine.kernel, *row)
    if happens != "ok":
        assert outcome(machine[None, row].stdout) == happens
    case = machine["log", row]
    assert (outcome(case.stdout), verdicts(case)) == (happens, [verdict])

    if verdict == "safe":
        assert (summary(case), case.stderr) == ([], "")
        return
    problem = "fork-corrupts-memory" if verdict == "unsafe" else "child-segfault"
    is_error = verdict == "unsafe" or happens == "SEGV"
    assert summary(case) == [(problem, "error" if is_error else "warning")]
    assert where(case.report["findings"][0]) == place(DATA / "native/fork_hazard.c", "= fork())")


@pytest.mark.parametrize("row", FIX_CASES, ids="-".join)
def test_fix_gives_whole_data_or_refuses(machine, row):
    expected = "ok" if truth(machine.kernel, *row)[1] == "safe" else "refused"
    case = machine["fix", row]
    assert outcome(case.stdout + case.stderr) == expected
    assert case.report["settings"] == (["FI_EFA_FORK_SAFE=1"] if machine.kernel == "5.10" else [])


def test_raise_and_abort_stop_the_fork_and_posix_spawn_is_left_alone(machine):
    for mode, action in (("raise", "refused"), ("abort", "aborted")):
        assert machine[mode].stdout == ""
        assert [fork["action"] for fork in machine[mode].report["forks"]] == [action]
    assert (outcome(machine["posix_spawn"].stdout), machine["posix_spawn"].stderr) == ("ok", "")


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        (("libfabric", ""), "child-may-hang"),  # Its memory is whole, but the library has threads.
        (("libfabric", FORK_SAFE), "child-may-crash"),
        (("UCX", "n"), "child-may-hang"),
        (("UCX", "y"), "child-may-crash"),
    ],
    ids=str,
)
def test_it_holds_for_whoever_uses_verbs(machine, name, verdict):
    case = machine[name]
    assert "forked" in case.stdout
    assert verdicts(case)[-1] == verdict


def test_a_crashed_worker_is_traced_to_its_fork_and_its_own_handlers_run(machine):
    case = machine["pyverbs"]
    assert case.stdout.splitlines() == ["worker: -11", "worker: 11", "worker: 0"]
    assert "Fatal Python error: Segmentation fault" in case.stderr
    assert case.stderr.count("died on a page that it did not inherit (child-segfault; localh") == 1
    (finding,) = case.report["findings"]
    assert (finding["severity"], finding["count"], where(finding)) == ("error", 2, place(VERBS_JOB))
    advises_unsetting = finding["fixes"][0].startswith("unset RDMAV_FORK_SAFE")
    assert advises_unsetting == (machine.kernel == "6.1")


def test_a_crash_of_another_kind_is_not_laid_on_the_fork(machine):
    case = machine["unrelated"]
    assert case.stdout.splitlines() == ["worker: -11"] * 2
    assert summary(case) == [("child-segfault", "warning")]
    assert "A library turned that on by ibv_fork_init" in case.stderr


def test_the_shim_itself_survives_in_a_child_that_lacks_pages(machine):
    assert machine["missing environment"].stdout == "worker: 0\n"


def test_a_late_install_finds_the_marks(machine):
    case = machine["late"]
    assert case.stdout.splitlines() == ["child-may-crash", "worker: -11", "safe"]
    assert summary(case) == [("child-segfault", "error")]


def test_fix_spawns_tools_and_the_server_makes_workers_where_a_fork_corrupts(machine):
    is_at_risk = machine.kernel == "5.10"
    worker = "UnsafeForkError" if is_at_risk else "worker: 0"
    assert machine["fix huge pages"].stdout.splitlines() == ["tool ran", worker]
    assert ("--workers server" in machine["fix huge pages"].stderr) == is_at_risk
    assert machine["server"].stdout.splitlines() == ["tool ran", "worker: 0"]
    assert all(severity == "warning" for _, severity in summary(machine["server"]))


def test_the_aborting_handler_is_skipped_only_with_copy_on_fork(machine):
    assert LIBRARY_TEXT in machine["old libfabric", None].stderr
    case = machine["old libfabric", "fix"]
    if machine.kernel == "6.1":
        assert machine["tear down"].stdout.endswith("still registered: False\n")
        assert case.stdout.splitlines() == ["worker: 0", "still registered: True"]
        assert "since this kernel copies pinned pages" in case.stderr
    else:
        assert "UnsafeForkError" in case.stderr
        assert "registered memory is at risk" in case.stderr


def test_enomem_tells_huge_pages_from_overcommit_and_gives_no_efa_advice(machine):
    causes = {"overcommit": "overcommit policy"}
    if machine.kernel == "6.1":  # 5.10 does not try to copy them.
        causes["no huge page"] = "pinned huge pages"
    for name, cause in causes.items():
        (finding,) = machine[name].report["findings"][:1]
        assert (finding["problem"], finding["severity"]) == ("fork-enomem", "error")
        assert "Cannot allocate memory" in machine[name].stderr
        assert where(finding)[0] == str(VERBS_JOB)
        assert [cause in text for text in finding["evidence"]] == [True]
        assert "EFA" not in str(finding["fixes"])
