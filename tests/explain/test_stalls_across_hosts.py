"""With no shared directory, explain merges a stall from what the ranks printed."""

import base64
import gzip
import hashlib
import json
import re
import zlib

import pytest
from explain.test_explain_forms import FORMS
from support import (
    FORKGUARD,
    HEALTHY_MPI,
    JOBS,
    PYTHON,
    Sandbox,
    horovod_stack,
    place,
    slurm,
    stall_guard,
    stall_of,
    two_hosts,
    validate,
    wait_until,
    where,
)

from forkguard.diagnosis.logs.explanation import explain
from forkguard.diagnosis.logs.own import data_lines
from forkguard.render import explanation_json, explanation_text

pytestmark = [pytest.mark.mpi, pytest.mark.namespaces]

LOCK_JOB, STALLS = JOBS / "stall_mpi.py", JOBS / "stalls.py"
DATA_LINE = re.compile(r"data +(\w{16}):(\d+)/\d+:(\S+);")


def explained(*paths):
    document = json.loads(explanation_json.render(explain([str(path) for path in paths])))
    validate(document, "explain")
    return document


def explained_text(sandbox, text):
    path = sandbox.directory / "job.log"
    path.write_bytes(text.encode())
    return explained(path)


def on_two_hosts(sandbox, hosts, *job, inside=False, kill=True):
    """Run the job on two hosts, each of which has a records directory of its own."""
    sandbox.out.mkdir(exist_ok=True)
    guard, mpirun = stall_guard(sandbox, kill=kill), ["mpirun", "-H", hosts]
    launch = [*mpirun, *guard] if inside else [*guard, *mpirun]
    return sandbox.run(*two_hosts(sandbox.out), *launch, PYTHON, *job, env=HEALTHY_MPI)


def assert_blames_the_lock(document, rank=1):
    stall = stall_of(document["findings"])
    assert (stall["ranks"], where(stall), stall["role"]) == ([rank], place(LOCK_JOB), "cause")
    assert [(party["state"], party["cause"]) for party in stall["missing"]] == [
        ("stuck", "fork-deadlock")
    ]
    assert [stack["role"] for stack in stall["stacks"]] == ["rank", "child"]
    assert stall["stacks"][1]["where"]["function"] == "write_checkpoint"
    assert all(stack["python_stack"] and stack["native_stack"] for stack in stall["stacks"])
    assert (stall["outcome"], document["ended_by"]["problem"]) == ("ended", "stall")
    return stall


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Rank 1 is stuck, alone on node2, where it cannot learn that the others wait."""
    box = Sandbox(tmp_path_factory.mktemp("apart"))
    try:
        result = on_two_hosts(box, "node1,node2", LOCK_JOB)
        assert result.returncode == 124
        assert stall_of(box.report()["findings"])["missing"][0]["state"] == "unknown"
        return result.stderr
    finally:
        box.close()


def records_in(log):
    texts = {}
    for name, _, text in DATA_LINE.findall(log):
        texts[name] = texts.get(name, "") + text
    return [json.loads(base64.b64decode(text)) for text in texts.values()]


def printed(records):
    lines = []
    for record in records:
        data = json.dumps(record).encode()
        name = hashlib.sha256(data).hexdigest()[:8] + f"{zlib.crc32(data):08x}"
        texts = re.findall(".{1,800}", base64.b64encode(data).decode())
        lines += [
            f"forkguard[{record['rank']}]:   data     {name}:{at}/{len(texts)}:{text};\n"
            for at, text in enumerate(texts, 1)
        ]
    return "".join(lines)


def test_a_missing_rank_alone_on_its_host_is_found(sandbox, log):
    stall = assert_blames_the_lock(explained_text(sandbox, log))
    assert [group["ranks"] for group in stall["waiting"]] == [[0]]
    result = sandbox.run(FORKGUARD, "explain", "-", stdin_text=log)
    assert result.returncode == 1
    assert "rank 1 (node2, pid" in result.stdout
    assert "with cache_lock:" in result.stdout
    assert "py-spy" not in result.stdout
    in_full = sandbox.run(FORKGUARD, "explain", "-v", "-", stdin_text=log).stdout
    assert len(in_full.splitlines()) > len(result.stdout.splitlines())


@pytest.mark.parametrize(
    ("hosts", "inside", "host"),
    [("node1:2,node2", False, "node1"), ("node1,node2:2", True, "node2")],
)
def test_the_missing_rank_may_be_on_either_host(sandbox, hosts, inside, host):
    result = on_two_hosts(sandbox, hosts, LOCK_JOB, inside=inside)
    assert result.returncode == 124
    stall = assert_blames_the_lock(explained_text(sandbox, result.stderr))
    assert stall["stacks"][0]["processes"][0]["host"] == host


def test_ranks_that_all_compute_for_long_give_no_finding(sandbox):
    result = on_two_hosts(sandbox, "node1,node2", STALLS, "mpi", "all_compute", kill=False)
    assert (result.returncode, result.stderr.count("this rank is computing") > 1) == (0, True)
    findings = explained_text(sandbox, result.stderr)["findings"]
    # On a loaded machine, the ranks may start far enough apart for a stall that clears.
    assert [
        f for f in findings if not f["cleared"] or f["waiting"][0]["call"] == "MPI_Allreduce"
    ] == []


def by_rank(sandbox, log):
    for rank in set(re.findall(r"^forkguard\[(\d+)\]", log, re.M)):
        lines = re.findall(rf"^forkguard\[{rank}\].*\n", log, re.M)
        sandbox.write(f"logs/rank.{rank}/stderr", "".join(lines))
    return explained(sandbox.directory / "logs")


def test_a_slow_checkpoint_is_cleared_and_no_error(sandbox):
    result = on_two_hosts(
        sandbox, "node1,node2", STALLS, "mpi", "checkpoint", inside=True, kill=False
    )
    assert result.returncode == 0
    for document in (explained_text(sandbox, result.stderr), by_rank(sandbox, result.stderr)):
        assert (document["ended_by"], {f["severity"] for f in document["findings"]}) == (
            None,
            {"warning"},
        )
        stall = max(document["findings"], key=lambda found: found["waited"])
        assert (stall["cleared"], stall["ranks"], stall["where"]["function"]) == (
            True,
            [1],
            "compute",
        )
    cut_short = result.stderr[: result.stderr.rindex("), cleared")].rpartition("\n")[0]
    assert not stall_of(explained_text(sandbox, cut_short)["findings"])["cleared"]


@pytest.mark.horovod
@pytest.mark.slurm
def test_under_srun_explain_agrees_with_the_report(sandbox):
    job = ["srun", "-l", "-n", "2", "--mpi=pmi2", *stall_guard(sandbox), "python", LOCK_JOB]
    result = sandbox.run(*horovod_stack(), *slurm(), *job)
    assert result.returncode == 124
    document = explained_text(sandbox, result.stderr)
    (stall,) = document["findings"]
    assert (where(stall), document["ended_by"]["problem"]) == (place(LOCK_JOB), "stall")
    reported = stall_of(sandbox.report()["findings"])
    for key in ("title", "ranks", "where", "fixes"):
        assert stall[key] == reported[key]


def test_the_stall_that_run_prints_is_read_without_data_lines(sandbox):
    command = [*stall_guard(sandbox), "mpirun", "-n", "2", PYTHON, LOCK_JOB]
    log = sandbox.run(*command, env=HEALTHY_MPI).stderr
    assert not DATA_LINE.search(log)
    before_the_summary = log[: re.search(r"forkguard: \d findings? in", log).start()]
    for text in (log, before_the_summary):
        stall = stall_of(explained_text(sandbox, text)["findings"])
        assert (stall["ranks"], stall["role"], stall["count"]) == ([1], "cause", 1)
        assert (stall["where"]["line"], stall["severity"]) == (place(LOCK_JOB)[1], "error")
        assert "a new lock in a fork handler" in stall["fixes"][0]
    cleared = "forkguard: warning: rank 1 was slow, and the stall cleared (stall; rank 1)\n"
    findings = explained_text(sandbox, before_the_summary + cleared)["findings"]
    # On a loaded machine, the ranks' start is a stall of its own.
    assert {(found["cleared"], found["severity"]) for found in findings} == {(True, "warning")}
    assert [1] in [found["ranks"] for found in findings]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_log_gives_the_same(sandbox, log, form):
    changed = FORMS[form](log)
    path = sandbox.directory / "job.log"
    path.write_bytes(changed if isinstance(changed, bytes) else changed.encode())
    assert_blames_the_lock(explained(path))


def test_files_copies_and_escapes_change_nothing(sandbox, log):
    assert_blames_the_lock(by_rank(sandbox, log))
    assert assert_blames_the_lock(explained_text(sandbox, log + log))["count"] == 1
    wrapped = "".join(json.dumps({"log": line}) + "\n" for line in log.splitlines())
    assert_blames_the_lock(
        explained_text(sandbox, wrapped.replace("/", "\\/").replace("=", "\\u003d"))
    )
    packed = sandbox.directory / "job.log.gz"
    packed.write_bytes(gzip.compress(log.replace("\n", "\r\n").encode()))
    assert_blames_the_lock(explained(packed))


@pytest.mark.parametrize("tag", ["", "[1,{}]<stderr>:"])
def test_a_data_line_that_another_rank_cut_in_two(sandbox, log, tag):
    def cut(line):
        own = tag.format(line[1])
        return f"{own}{line[0][:60]}{tag.format(7)}loss 0.25\n{own}{line[0][60:]}"

    document = explained_text(sandbox, re.sub(r"forkguard\[(\d)\]: +data .{300,}", cut, log))
    stall = stall_of(document["findings"])
    assert (stall["ranks"], where(stall)) == ([1], place(LOCK_JOB))
    if tag:  # Only the launcher's labels show which halves belong together.
        assert_blames_the_lock(document)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("damage", ["", r"\1AAAA"])
def test_the_tag_replaces_damaged_data_lines(sandbox, log, rank, damage):
    lost = rf"(forkguard\[{rank}\]: +data +\w+:1/\d+:.{{80}})" + (".{4}" if damage else ".*\n")
    document = explained_text(sandbox, re.sub(lost, damage, log))
    stall = stall_of(document["findings"])
    assert (stall["ranks"], where(stall)) == ([1], place(LOCK_JOB))
    assert not damage or "could not be read" in document["notes"][0]


def test_with_no_data_lines_the_tags_give_the_stall(sandbox, log):
    words = "".join(re.findall(r"forkguard\[\d\]: (?!  data).*\n", log))
    stall = stall_of(explained_text(sandbox, words)["findings"])
    assert (stall["ranks"], where(stall), stall["outcome"]) == ([1], place(LOCK_JOB), "ended")


@pytest.mark.parametrize("change", [{"format": 2}, {"dump": "x"}, {"host": None}, {"process": 3}])
def test_a_bad_record_is_noted(sandbox, log, change):
    dump = next(record for record in records_in(log) if record["type"] == "dump")
    document = explained_text(sandbox, printed([{**dump, **change}]) + log)
    assert_blames_the_lock(document)
    assert "1 record in forkguard's data lines could not be read" in document["notes"][0]


@pytest.mark.parametrize("hours", [-5, 5])
def test_clocks_may_differ(sandbox, log, hours):
    records = records_in(log)
    for record in records:
        record["time_us"] += hours * 3600 * 10**6 * (record["host"] == "node2")
    assert assert_blames_the_lock(explained_text(sandbox, printed(records)))["waited"] < 60


def test_a_withdrawn_hint_blames_no_line(sandbox, log):
    records = records_in(log)
    last = [record for record in records if record["rank"] == 1][-1]
    stall = stall_of(
        explained_text(sandbox, printed([*records, {**last, "type": "resumed"}]))["findings"]
    )
    assert (stall["ranks"], stall["where"], stall["missing"][0]["state"]) == ([1], None, "unknown")
    assert "explain" not in " ".join(stall["fixes"])


@pytest.mark.parametrize("max_bytes", [data_lines._MAX_BYTES, 4 << 20])
def test_the_one_missing_rank_of_a_thousand_is_not_sampled_away(
    sandbox, log, monkeypatch, max_bytes
):
    monkeypatch.setattr(data_lines, "_MAX_BYTES", max_bytes)
    records = [{**record, "world_size": 1000} for record in records_in(log)]
    for record in records:
        record["groups"] = [{**group, "size": 1000} for group in record.get("groups", ())]
    waiting = [record for record in records if record.get("waiting")][-1]
    others = [
        {**waiting, "rank": rank, "pid": rank, "host": f"n{rank // 8}", "dump": copy, "groups": []}
        for copy in range(8)
        for rank in range(2, 1000)
    ]
    last_hint = max(record.get("dump", 0) for record in records if record["rank"] == 1)
    records = [r for r in records if r["rank"] == 0 or r.get("dump") == last_hint]
    text = printed([*others[:4000], *records, *others[4000:]])
    assert len(text) > 6 << 20
    stall = assert_blames_the_lock(explained_text(sandbox, text))
    assert sum(len(group["ranks"]) for group in stall["waiting"]) == 999
    assert stall["count_is_exact"] == (max_bytes > 4 << 20)
    shown = explanation_text.render(explain([str(sandbox.directory / "job.log")]))
    assert len(shown.splitlines()) < 40


def test_a_restart_is_the_cause_and_its_stall_follows(sandbox):
    job = sandbox.write(
        "job.py",
        """\
        import os, sys
        from mpi4py import MPI
        if MPI.COMM_WORLD.rank == 1:
            os.execl(sys.executable, "py", "-c", "import signal; signal.pause()")  # blame
        MPI.COMM_WORLD.Barrier()
        """,
    )
    document = explained_text(
        sandbox, on_two_hosts(sandbox, "node1,node2", job, inside=True).stderr
    )
    stall = stall_of(document["findings"])
    assert (document["ended_by"]["problem"], stall["role"]) == (
        "exec-after-mpi-init",
        "consequence",
    )
    assert (stall["ranks"], stall["missing"][0]["cause"]) == ([1], "restarted")
    assert where(stall) == ("job.py", place(job)[1])


def test_an_aborting_fork_explains_a_silent_rank(sandbox, log):
    abort = (
        "forkguard[1]: this fork will abort the job (efa-fork-abort; rank 1, node2, pid 18)\n"
        "forkguard[1]:   at       train.py:31 in main    for batch in loader:\n"
    )
    document = explained_text(sandbox, abort + re.sub(r"forkguard\[1\].*\n", "", log))
    stall = stall_of(document["findings"])
    assert (document["ended_by"]["problem"], stall["role"]) == ("efa-fork-abort", "consequence")
    assert (where(stall), stall["missing"][0]["state"]) == (("train.py", 31), "dead")


@pytest.mark.horovod
def test_horovods_own_warning_is_merged(sandbox):
    sandbox.out.mkdir()
    job = ["mpiexec", "-hosts", "node1,node2", "-n", "2", "-prepend-rank"]
    job += [*stall_guard(sandbox, kill=False), "python", STALLS, "horovod", "blocked"]
    env = {"HOROVOD_STALL_CHECK_TIME_SECONDS": 1}
    log = sandbox.directory / "job.log"
    with log.open("w") as file:
        hosts = [*horovod_stack(), *two_hosts(sandbox.out)]
        launcher = sandbox.start(
            *hosts, "sh", "-c", '"$@" & read _; kill $!; wait', "sh", *job, env=env, stderr=file
        )
    expected = ("Missing ranks:", "hvd.allreduce(", "threading.Event().wait()")
    wait_until(lambda: all(words in log.read_text() for words in expected), 90)
    launcher.communicate("\n", 30)
    document = explained(log)
    stall = stall_of(document["findings"])
    assert (stall["ranks"], where(stall), stall["role"]) == (
        [1],
        place(STALLS, "blocked here"),
        "cause",
    )
    assert any("One or more tensors" in quote["text"] for quote in stall["quotes"])


@pytest.mark.horovod
def test_mpich_ends_a_missing_rank_on_another_host(sandbox):
    sandbox.out.mkdir()
    mpiexec = ["mpiexec", "-hosts", "node1,node2"]
    job = [*mpiexec, *stall_guard(sandbox), "python", LOCK_JOB]
    result = sandbox.run(*horovod_stack(), *two_hosts(sandbox.out), *job, timeout=60)
    assert result.returncode == 124
    assert stall_of(explained_text(sandbox, result.stderr)["findings"])["ranks"] == [1]
