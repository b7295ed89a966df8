"""explain as a command: the sample logs, real jobs, bad input and exit statuses."""

import bz2
import gzip
import json
import lzma
import os
import pkgutil
import random
import re

import pytest
from explain.test_explain_forms import zstd
from support import DATA, FORKGUARD, JOBS, PYTHON, place, validate, where

from forkguard.diagnosis.logs import problems

LOGS = DATA / "logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())
ABORT = LOGS / "efa-abort-mpirun-tagged.log"
WARNING = LOGS / "ompi-warning-at-import.log"
HEALTHY = LOGS / "healthy-efa-job.log"


def explained(sandbox, *words, **options):
    result = sandbox.run(FORKGUARD, "explain", "--format", "json", *words, **options)
    document = json.loads(result.stdout)
    validate(document, "explain")
    return document


def real_log(sandbox, efa, job, guard=()):
    result = sandbox.run(*efa, *guard, "mpirun", "--tag-output", "-n", "2", PYTHON, job)
    return explained(sandbox, "-", stdin_text=result.stderr + result.stdout)


def test_every_module_of_problems_is_named_after_one():
    modules = {module.name.replace("_", "-") for module in pkgutil.iter_modules(problems.__path__)}
    assert modules <= problems.LOG_PROBLEMS.keys()


@pytest.mark.parametrize("name", sorted({*EXPECTED, *(log.name for log in LOGS.glob("*.log"))}))
def test_sample_logs(sandbox, name):
    findings = explained(sandbox, LOGS / name)["findings"]
    assert [finding["problem"] for finding in findings] == EXPECTED[name]["problems"]
    lines = (LOGS / name).read_text().split("\n")
    for finding in findings:
        assert finding["ranks"] == EXPECTED[name]["ranks"]
        assert finding["fixes"] and finding["quotes"]
        for quote in finding["quotes"]:
            assert quote["text"].strip(".") in re.sub("\x1b.*?m", "", lines[quote["line"] - 1])
            assert f"line {quote['line']}: {quote['text']}" in finding["evidence"]


def test_text_leads_with_the_cause_and_sets_consequences_apart(sandbox):
    cause, consequence = sandbox.run(FORKGUARD, "explain", ABORT).stdout.split("\n\n")
    assert cause.startswith(
        "What ended the job:\n"
        "error: libfabric aborted the process at a fork (efa-fork-abort; rank 3)\n"
        "  log      line 8: As a result, the libfabric EFA provider is operating in\n"
    )
    assert "no help  FI_PROVIDER" in cause and "next     forkguard run" in cause
    assert consequence.startswith("What followed from it:\nerror: ranks lost contact")


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ([ABORT], 1),
        ([ABORT, "--fail-on", "never"], 0),
        ([WARNING], 0),
        ([WARNING, "--fail-on", "warning", HEALTHY], 1),
        ([HEALTHY, "--fail-on", "warning"], 0),
        ([ABORT, "--fail-on", "always"], 2),
        ([], 2),
    ],
)
def test_exit_status(sandbox, words, status):
    assert sandbox.run(FORKGUARD, "explain", *words).returncode == status


def test_healthy_log(sandbox):
    assert sandbox.run(FORKGUARD, "explain", HEALTHY).stdout == f"{HEALTHY}: nothing recognised\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n", "empty"),
        (gzip.compress(b""), "empty"),
        (bytes(5000), "binary"),
        (bytes(random.Random(0).choices(range(256), k=5000)), "binary"),
        (b"PK\x03\x04 job.log", "unpack it"),
        (gzip.compress(b"step 1\n" * 99)[:-9], "cut short"),
        (gzip.compress(b"step 1\n" * 99)[:12], "cut short"),
        (zstd(b"step 1\n" * 99)[:-4], "cut short"),
        (b"BZh1" + b"damaged" * 9, "cut short or damaged"),
        (gzip.compress(zstd(ABORT.read_bytes())), "compression or encoding is unknown"),
        (
            lzma.compress(ABORT.read_bytes(), lzma.FORMAT_ALONE),
            "compression or encoding is unknown",
        ),
        (ABORT.read_text().encode("cp500"), "compression or encoding is unknown"),
        (b"rank-3.log".ljust(257, b"\0") + b"ustar\0" + ABORT.read_bytes(), "unpack it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line_and_the_rest_are_read(sandbox, content, cause):
    if content is not None:
        (sandbox.directory / "bad.log").write_bytes(content)
    result = sandbox.run(FORKGUARD, "explain", "bad.log", ABORT)
    (line,) = result.stderr.splitlines()
    assert "bad.log" in line and cause in line
    assert result.returncode == 2
    assert "efa-fork-abort; rank 3" in result.stdout


def test_what_precedes_the_damage_in_a_gzip_is_read(sandbox):
    (sandbox.directory / "cut.gz").write_bytes(gzip.compress(ABORT.read_bytes())[:-20])
    assert explained(sandbox, "cut.gz")["findings"][0]["ranks"] == [3]


def test_a_log_that_is_cut_short_is_not_called_healthy(sandbox):
    (sandbox.directory / "cut.gz").write_bytes(gzip.compress(HEALTHY.read_bytes())[:-20])
    result = sandbox.run(FORKGUARD, "explain", "cut.gz")
    assert result.stdout == "cut.gz: nothing recognised in what could be read\n"
    assert result.returncode == 2


def test_the_content_and_not_the_name_decides_how_a_log_is_unpacked(sandbox):
    (sandbox.directory / "plain.log.gz").write_bytes(ABORT.read_bytes())
    (sandbox.directory / "packed.log").write_bytes(zstd(ABORT.read_bytes()))
    assert explained(sandbox, "plain.log.gz")["findings"][0]["ranks"] == [3]
    piped = f"cat packed.log | PATH= {FORKGUARD} explain -"
    assert "efa-fork-abort; rank 3" in sandbox.run("sh", "-c", piped).stdout


@pytest.mark.parametrize("library", ["ahocorasick_rs", "xopen"])
def test_only_reading_a_log_needs_its_libraries(sandbox, library):
    hidden = f"import sys, runpy; sys.modules[{library!r}] = None; "
    hidden += "runpy.run_module('forkguard', run_name='__main__')"
    result = sandbox.run(PYTHON, "-c", hidden, "explain", ABORT)
    (line,) = result.stderr.splitlines()
    assert f"explain needs {library}" in line and result.returncode == 2
    for words in (["explain", "--help"], ["completion", "bash"]):
        assert sandbox.run(PYTHON, "-c", hidden, *words).returncode == 0


def test_control_characters_never_reach_the_terminal(sandbox):
    text = ABORT.read_text().replace("As a result", "\x1b]0;title\x07\x1bc\x9b2J\x08\u202e")
    sandbox.write("a\x1b[2J.log", text)
    result = sandbox.run(FORKGUARD, "explain", "a\x1b[2J.log", HEALTHY, "gone\x1b[2J")
    assert "EFA provider is operating" in result.stdout
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize("name", ["1/rank.{:02}/stderr", "rank-{}.log", "attempt_0/{}/stderr.log"])
def test_a_directory_of_per_rank_files(sandbox, name):
    for rank in range(4):
        own = re.findall(rf"^\[1,{rank}\]<stderr>:(.*\n)", ABORT.read_text(), re.M)
        sandbox.write("out/" + name.format(rank), re.sub(r"\[1,3\]<stderr>:", "", "".join(own)))
    document = explained(sandbox, "out")
    cause, lost = document["findings"]
    assert (cause["ranks"], lost["reported_by"], document["unread"]) == ([3], [0, 1], [])
    assert cause["evidence"][0].startswith(f"out/{name.format(3)}:4: ")


@pytest.mark.parametrize(
    ("name", "pack"),
    [("rank-1.log.zst", zstd), ("rank-1.log.bz2", lambda data: bz2.compress(data, 1))],
)
def test_a_compressed_log_behind_a_link_in_a_directory(sandbox, name, pack):
    logs = sandbox.write("job/logs/rank-0.log", "step 1\n").parent
    sandbox.write("job/older.log", (LOGS / "fork-enomem-srun.log").read_text())
    sandbox.write(f"scratch/{name}", "").write_bytes(pack(b"EFA provider is operating in\n"))
    for link, target in {"node1": "../../scratch", "same": "node1", "up": ".."}.items():
        (logs / link).symlink_to(target)
    (finding,) = explained(sandbox, logs)["findings"]
    assert (finding["problem"], finding["ranks"], finding["count"]) == ("efa-fork-abort", [1], 1)


def test_every_file_of_a_directory_that_was_not_read_is_named(sandbox):
    logs = sandbox.write("logs/rank-0.log", "step 1\n").parent
    sandbox.write("logs/.nfs01", "step 1\n")
    os.mkfifo(logs / "pipe")
    (logs / "rank-2.log").symlink_to("purged")
    for name in ("events.out.tfevents.17.node1", "rank-1.log.lz4"):
        (logs / name).write_bytes(bytes(range(256)))
    document = explained(sandbox, "logs")
    assert [item["file"] for item in document["unread"]] == [
        "logs/rank-1.log.lz4",
        "logs/rank-2.log",
    ]
    assert all(name in document["notes"][0] for name in (".nfs01", "pipe", "tfevents"))


def test_a_directory_without_logs(sandbox):
    sandbox.write("out/stderr", "")
    result = sandbox.run(FORKGUARD, "explain", "out")
    assert (result.returncode, result.stdout) == (2, "")
    assert "holds no log" in result.stderr


def test_real_abort(sandbox, efa):
    cause = real_log(sandbox, efa, JOBS / "pool_job.py")["findings"][0]
    assert (cause["problem"], cause["role"]) == ("efa-fork-abort", "cause")
    assert cause["ranks"] and "The wording is that of libfabric 1.11.0." in cause["evidence"]


@pytest.mark.parametrize(
    ("mode", "role", "severity"),
    [
        ("log", "cause", "error"),
        ("raise", "cause", "error"),
        ("abort", "cause", "error"),
        ("fix", "other", "warning"),
    ],
)
def test_our_own_messages_agree_with_the_report(sandbox, efa, mode, role, severity):
    job = JOBS / "pool_job.py"
    findings = real_log(sandbox, efa, job, sandbox.guarded(mode))["findings"]
    (finding,) = [found for found in findings if found["problem"] != "mpi-peer-lost"]
    assert (finding["role"], finding["severity"], where(finding)) == (role, severity, place(job))
    reported = sandbox.finding()
    assert finding["title"] == reported["title"] or mode in ("raise", "abort")
    assert finding["fixes"] == reported["fixes"] or mode == "fix"


def test_real_spawned_worker(sandbox, efa):
    job = sandbox.write(
        "spawn.py",
        """
        import multiprocessing, os, traceback
        from concurrent.futures import ProcessPoolExecutor
        from mpi4py import MPI
        if __name__ == "__main__" and MPI.COMM_WORLD.rank == 1:
            try:
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")).submit(abs, 1).result()
            except Exception:
                traceback.print_exc()
                os._exit(1)
        """,
    )
    cause = real_log(sandbox, ["env", "RDMAV_FORK_SAFE=1", *efa], job)["findings"][0]
    assert (cause["title"], cause["ranks"]) == ("a worker started MPI again, and failed", [1])


def test_real_restart_by_exec(sandbox, efa):
    job = sandbox.write(
        "restart.py",
        """
        import os, sys
        from mpi4py import MPI
        MPI.COMM_WORLD.barrier()
        if len(sys.argv) == 1:
            print("settings changed, restarting", file=sys.stderr, flush=True)
            os.execv(sys.executable, [sys.executable, __file__, "again"])
        """,
    )
    findings = real_log(sandbox, efa, job)["findings"]
    assert [(found["problem"], found["role"]) for found in findings] == [
        ("exec-after-mpi-init", "cause"),
        ("mpi-init-failed", "consequence"),
    ]
