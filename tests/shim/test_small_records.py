"""Records stay small however many short processes a job has, and old records cost a run nothing."""

import json
import os
import shutil

import pytest
from support import DATA, FORKGUARD, PYTHON, place, where

from forkguard.diagnosis import merge
from forkguard.diagnosis.stalls import recorded, wording
from forkguard.records import reader, runs
from forkguard.records.tail import DirectoryFollower, FileFollower

# Each starts $1 short processes.
LOOPS = {
    "os.system": "python -c \"import os; [os.system('true | true') for _ in range($1)]\"",
    "subshells": "for n in $(seq $1); do (/bin/true | (/bin/true; /bin/true)); done",
    "xargs": "seq $1 | xargs -P 2 -n 1 bash -c 'echo $(true) | cat' >/dev/null",
    "make": "make -s -j2 -f - $(seq $1) <<<'%: ; @true | true'",
    "Pythons": "seq $1 | xargs -n 1 python -ISc pass",
    "Pythons that fork": "seq $1 | xargs -n 1 python -ISc 'import posix; posix.fork()'",
}

# Runs a forkguard command, and prints each old record file that it opens.
AUDITED = """\
import sys
sys.addaudithook(lambda event, of: event == "open" and "node-old" in str(of[0]) and print(of[0]))
from forkguard.cli.main import main
sys.exit(main())
"""


def file_count(directory):
    return sum(len(files) for _, _, files in os.walk(directory))


def total_forks(report):
    return sum(fork["count"] for fork in report["forks"]) + report["coverage"]["unlisted_forks"]


@pytest.mark.parametrize("loop", LOOPS)
def test_many_short_processes_leave_few_files(sandbox, loop):
    sandbox.guard("bash", "-c", LOOPS[loop], "bash", 70)
    assert file_count(sandbox.out) < 40


def test_many_commands_after_env_leave_few_files(sandbox):
    script = (
        'eval "$(forkguard env --out records)"; for n in $(seq 100); do sh -c "true|true"; done'
    )
    sandbox.run("bash", "-c", script)
    assert file_count(sandbox.out) < 25
    assert total_forks(sandbox.report()) == 200


def test_every_fork_is_counted_and_a_new_place_is_listed_however_late(sandbox):
    job = sandbox.script("""
        for _ in range(100):
            reap(os.fork() or [reap(os.fork()) for _ in range(2)] and 0)
        child = os.fork()
        if not child:
            for _ in range(300): reap(os.fork())  # blame
        reap(child)
    """)
    sandbox.guard(PYTHON, job)
    report = sandbox.report()
    assert total_forks(report) == 601
    assert [fork["count"] for fork in report["forks"] if where(fork) == place(job)] == [300]
    assert file_count(sandbox.out) < 25


def test_each_rank_lists_its_own_forks(sandbox):
    job = sandbox.script("for _ in range(20): os.system('true | true')")
    script = f"for n in 0 1; do RANK=$n WORLD_SIZE=2 python {job}; done"
    sandbox.guard("sh", "-c", script)
    assert {tuple(fork["ranks"]) for fork in sandbox.report()["forks"]} >= {(0, 1)}


def test_an_unlisted_process_still_has_its_own_events(sandbox):
    job = sandbox.script("import forkguard; reap(os.fork()); print(len(forkguard.events()))")
    result = sandbox.guard("sh", "-c", f"for n in $(seq 18); do python {job}; done")
    assert result.stdout.split() == ["1"] * 18
    assert sandbox.report()["coverage"]["unlisted_forks"] == 2


@pytest.mark.long
def test_each_test_sees_the_safe_forks_of_its_own_children(sandbox):
    tests = """
        import os, pytest
        @pytest.mark.parametrize("turn", range(20))
        def test(turn, forkguard_events):
            os.system("true | true")
            assert len(forkguard_events) == 1
    """
    sandbox.write("test_pipelines.py", tests)
    assert sandbox.run(PYTHON, "-m", "pytest", "--forkguard").returncode == 0


def test_dangerous_forks_are_always_listed_with_their_ancestors(sandbox, efa):
    job = sandbox.script("""
        start_fabric()
        try: os.fork()  # blame
        except RuntimeError: pass
    """)
    script = f"for n in $(seq 40); do sh -c 'true | true'; done; sh -c 'python {job} | cat'; true"
    sandbox.guard("bash", "-c", script, mode="raise", stack=efa)
    assert where(sandbox.finding()) == place(job)
    files = reader.read_directory(str(sandbox.out))
    (bash,) = merge.merge("", files, with_timeline=True).timeline.tree
    (python,) = bash.children[0].children
    assert (bash.program, bash.children[0].program, python.forks) == ("bash", "sh", 1)


def test_stacks_finds_an_unlisted_process(sandbox):
    job = sandbox.script("print(flush=True); input()")
    loop = "for n in $(seq 20); do python -ISc pass; done"
    script = f'eval "$(forkguard env --out records)"; {loop}; python {job}; true'
    sandbox.start("bash", "-c", script).stdout.readline()
    assert "job.py" in sandbox.run(FORKGUARD, "stacks", sandbox.out).stdout


@pytest.mark.parametrize("run", ["20260101-120000-123456", "job-0123456789ab", None])
@pytest.mark.parametrize("host", ["node", "ip-10-0-1-23.ec2", "n-1-2"])
def test_a_file_name_parses_into_its_parts(host, run):
    name = runs.names.parse((f"{run}+" if run else "") + f"{host}-7-2000000.jsonl")
    assert (name.host, name.pid, name.time, name.run) == (host, 7, 2.0, run)


def leave_old_files(sandbox):
    sandbox.out.mkdir()
    (sample, *_) = sorted((DATA / "samples/records-format-1").iterdir())
    for run in ("", "job-0123456789ab+"):
        shutil.copy(sample, sandbox.out / f"{run}node-old-1-1.jsonl")
        sandbox.write(f"records/{run}node-old-2-1.jsonl", "")
        sandbox.write(f"records/{run}node-old-3-1.jsonl", '{"type":"proc')
        sandbox.write(f"records/{run}node-old-4-1.lost", "")
    for path in sandbox.out.iterdir():
        os.utime(path, (0, 0))


@pytest.mark.parametrize(
    "command",
    [
        ["run", "--fail-on", "warning", "true"],
        ["run", "--stall-after", "9", "sleep", "0.3"],
    ],
)
def test_old_files_are_not_opened_and_cause_no_message(sandbox, command):
    leave_old_files(sandbox)
    audited = [PYTHON, sandbox.write("audited.py", AUDITED)]
    result = sandbox.run(*audited, *command, env={"FORKGUARD_OUT": sandbox.out})
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    report = sandbox.run(*audited, "report", sandbox.out)
    assert "node-old-1-1.jsonl" in report.stdout, "so the audit works"
    assert sandbox.report()["blind"] is None
    assert [note for note in sandbox.report()["notes"] if "Left out" not in note] == []
    assert sandbox.report(sandbox.out, "--all")["coverage"]["lost_dangers"] == 2


def test_old_files_do_not_fail_a_pytest_session(sandbox):
    leave_old_files(sandbox)
    sandbox.write("test_one.py", "def test(): pass")
    result = sandbox.run(PYTHON, "-m", "pytest", "--forkguard", env={"FORKGUARD_OUT": sandbox.out})
    assert result.returncode == 0


def test_a_directory_is_listed_again_only_when_it_may_have_changed(tmp_path, monkeypatch):
    clock, listings = [0.0], []
    monkeypatch.setattr("forkguard.records.tail._monotonic", lambda: clock[0])
    monkeypatch.setattr(runs.names, "scandir", lambda d: listings.append(d) or os.scandir(d))
    follower = DirectoryFollower(runs.Run("run", str(tmp_path), False))
    follower.new_files()
    before = tmp_path.stat()
    (tmp_path / "run+node-1-1.jsonl").touch()
    os.utime(tmp_path, ns=(before.st_atime_ns, before.st_mtime_ns))  # within one tick of the clock
    clock[0] = 10
    assert [len(follower.new_files()) for _ in range(50)] == [1] + [0] * 49
    assert len(listings) == 2


def test_a_growing_file_is_read_once_and_by_whole_lines(tmp_path):
    sample = max((DATA / "samples/records-format-1-stall").iterdir())
    path, content = tmp_path / sample.name, sample.read_bytes()
    follower = FileFollower(str(path))
    for start in range(0, len(content), 700):
        with path.open("ab") as file:
            file.write(content[start : start + 700])
        follower.read()
    assert follower.file.journal.dumps == reader.read_file(str(sample)).journal.dumps != []


def test_a_running_jobs_stalls_are_each_judged_a_few_times_and_counted_once(monkeypatch):
    samples = sorted((DATA / "samples/records-format-1-stall").iterdir())
    lines = {path: [json.loads(line) for line in path.open()] for path in samples}
    files = {path: reader.RecordFile(str(path)) for path in samples}
    whole = {path: reader.RecordFile(str(path)) for path in samples}
    judged, judge = [], wording._finding
    monkeypatch.setattr(wording, "_finding", lambda *given: judged.append(1) or judge(*given))

    growing = recorded.StallCache()
    for number in range(1, 101):
        for path in samples:
            for line in lines[path]:
                if line["type"] == "stall":
                    line = {**line, "event": "cleared"}
                if line.get("stall") or number == 1:
                    for file in (files[path], whole[path]):
                        file.add({**line, "stall": number})
        findings = growing.findings(list(files.values()), newest=number)
    assert len(judged) <= 300
    assert [finding.total for finding in findings] == [100]
    assert findings == recorded.findings(list(whole.values()))
