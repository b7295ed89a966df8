"""Inputs that once broke a reader or a renderer."""

import json

import pytest
from fuzzing.targets import as_printed, check_output
from support import DATA, FORKGUARD

LIMITS = ["prlimit", f"--data={400 << 20}", "--cpu=15"]
FORKING_RANK = max(DATA.glob("samples/records-format-1/*"))
AUTHOR = {"time_us": 1, "format": 1, "host": "node7", "pid": 7, "takes_part": True, "stall": 1}


def report_with(sandbox, old, new, *words):
    sandbox.write(f"records/{FORKING_RANK.name}", FORKING_RANK.read_text().replace(old, new))
    result = sandbox.run(*LIMITS, FORKGUARD, "report", sandbox.out, "--format", "json", *words)
    check_output(result.stdout, "json")
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    "value", ["NaN", "1e999", "[" * 900 + "]" * 900], ids=["NaN", "inf", "deep"]
)
def test_a_value_that_is_copied_unchecked_leaves_the_json_valid(sandbox, value):
    report = report_with(sandbox, '"fabric":{', f'"fabric":{{"odd":{value},')
    assert report["coverage"]["damaged_lines"] == 1


def test_a_path_of_many_parts_takes_no_quadratic_time(sandbox):
    old, new = '"/home/me/pool_job.py"', f'"{"/a" * 100_000}"'
    # The path is in the fork's record, and in three records of the fabric.
    assert report_with(sandbox, old, new, "--allow", "pkg")["coverage"]["damaged_lines"] == 4


def test_a_run_whose_id_is_invalid_unicode(sandbox):
    assert report_with(sandbox, '"run":"', '"run":"\\ud800')["findings"]


def test_a_huge_rank_does_not_exhaust_memory(sandbox):
    waiting = {"name": "MPI_Barrier", "kind": "collective", "waited_ms": 9000}
    dump = {**AUTHOR, "type": "dump", "dump": 1, "rank": 2**62, "waiting": waiting}
    log = sandbox.write("job.log", as_printed(dump).decode())
    result = sandbox.run(*LIMITS, FORKGUARD, "explain", log)
    assert result.returncode in (0, 1) and result.stderr == ""


def test_wide_spans_of_ranks_in_a_log(sandbox):
    line = "forkguard[0]: error: it aborts (efa-fork-abort; 2 forks on ranks {})\n"
    spans = [f"{first}-999999, " * 20 + "7" for first in range(200)]
    log = sandbox.write("job.log", "".join(map(line.format, spans)))
    result = sandbox.run(*LIMITS, FORKGUARD, "explain", log)
    assert result.returncode in (0, 1) and result.stderr == ""
    assert "efa-fork-abort" in result.stdout


def test_a_label_past_the_limit_is_no_rank(sandbox):
    log = sandbox.write("job.log", "forkguard[1048577]: waits in MPI_Barrier (stall), waiting\n")
    assert len(sandbox.run(FORKGUARD, "explain", log, "--format", "json").stdout) < 10_000


def test_a_huge_world_that_a_process_joined_does_not_exhaust_memory(sandbox):
    joined = {"type": "rank", "time_us": 1, "rank": 0, "world_size": 2**40, "is_rank": True}
    lines = (json.dumps(record) for record in (joined, {**AUTHOR, "type": "dump", "dump": 1}))
    sandbox.write(f"records/{FORKING_RANK.name}", FORKING_RANK.read_text() + "\n".join(lines))
    assert sandbox.run(*LIMITS, FORKGUARD, "report", sandbox.out).stderr == ""
