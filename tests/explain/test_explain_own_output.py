"""explain reads what forkguard printed by its layout alone.

data/logs/format-1 has the output of real jobs under the first release, with its paths replaced.
"""

import base64
import re

import pytest
from explain.test_explain_forms import FORMS, explained
from support import DATA

LOGS = DATA / "logs/format-1"
# The problem, role, severity, ranks and line of the first finding.
EXPECTED = {
    "abort-mode": ("efa-fork-abort", "cause", "error", (0, 1), 16),
    "raise-mode": ("efa-fork-abort", "cause", "error", (0, 1), 16),
    "fix-mode": ("efa-fork-abort", "other", "warning", (0, 1), 16),
    "stall-on-two-hosts": ("stall", "cause", "error", (1,), 30),
    "stall-seen-by-run": ("stall", "cause", "error", (1,), 30),
    "stall-that-cleared": ("stall", "other", "warning", (1,), 64),
}
WAITS = "forkguard[0]: x (stall; rank 0, a, pid 7), waiting\nforkguard[0]:   at       j.py:4 in f\n"
MISSING = (
    "forkguard[1]: x (stall; rank 1, a, pid 8), missing\nforkguard[1]:   at       j.py:3 in f\n"
)
HINT = "forkguard[1]: x\nforkguard[1]:   at       j.py:3 in f\n"


def first_finding(tmp_path, content):
    finding, role, *_ = explained(tmp_path / "job.log", content).findings[0]
    line = finding.where and finding.where.line
    return finding.problem, role, finding.severity, finding.ranks, line


def sample(name):
    return (LOGS / f"{name}.log").read_text()


def printed_by_run(severity, ranks, words="", why=True):
    heading = f"forkguard: {severity}: x (stall; rank {ranks}){words}\n"
    return heading + "forkguard:   why      x\n" * why


@pytest.mark.parametrize("name", EXPECTED)
def test_logs_of_the_first_release_in_any_wording(tmp_path, name):
    headline = r"(forkguard(?:\[\d\])?: (?:error: |warning: |\S+ in main: )?)[a-z][^(\n]*"
    reworded = re.sub(headline, r"\1other words ", sample(name))
    assert first_finding(tmp_path, sample(name)) == EXPECTED[name]
    assert first_finding(tmp_path, reworded) == EXPECTED[name]


def test_a_refusal_that_a_job_caught_under_the_first_release_did_not_end_it(tmp_path):
    messages = "".join(re.findall(r"forkguard\[.*\n", sample("raise-mode")))
    assert first_finding(tmp_path, messages) == ("efa-fork-abort", "other", "error", (0, 1), 16)


@pytest.mark.parametrize("form", FORMS)
def test_data_lines_survive_every_form(tmp_path, form):
    text = "".join(re.findall(r"forkguard\[.*\n", sample("stall-on-two-hosts")))
    explanation = explained(tmp_path / "job.log", FORMS[form](text))
    finding = explanation.findings[0].finding
    assert (finding.ranks, finding.where.line) == ((1,), 30)
    assert finding.stall.missing[0].cause == "child-blocked"


@pytest.mark.parametrize("lost", ["0", "1", "2", "012"])
def test_a_rank_whose_data_lines_are_lost_is_placed_by_its_tag(tmp_path, lost):
    lines = re.findall(r"forkguard\[.*\n", sample("stall-on-two-hosts"))
    text = "".join(line for line in lines if not re.match(rf"forkguard\[[{lost}]\]: +data", line))
    assert first_finding(tmp_path, text) == EXPECTED["stall-on-two-hosts"]


def test_an_intact_event_does_not_hide_that_a_dump_is_lost(tmp_path):
    lines = re.findall(r"forkguard\[.*\n", sample("stall-on-two-hosts"))
    dump = base64.b64encode(b'{"type":"dump",').decode()
    text = "".join(line for line in lines if dump not in line)
    assert first_finding(tmp_path, text) == EXPECTED["stall-on-two-hosts"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (WAITS + MISSING, [((1,), 3)]),
        (HINT + WAITS, [((1,), 3)]),
        (HINT, []),
        (WAITS + MISSING.replace("missing", "waiting"), [((), 4)]),
        (WAITS + MISSING + "forkguard[0]: x (stall; rank 0, a, pid 7), cleared\n", []),
    ],
    ids=["missing", "hint", "hint alone", "all wait", "cleared"],
)
def test_a_stall_from_tags_alone(tmp_path, text, expected):
    findings = [found.finding for found in explained(tmp_path / "job.log", text).findings]
    assert [(finding.ranks, finding.where.line) for finding in findings] == expected


@pytest.mark.parametrize(
    ("printed", "expected"),
    [
        ([("warning", 1), ("error", 1), ("error", 1)], [("error", (1,))]),
        ([("error", 1), ("error", 2)], [("error", (2,))]),
        ([("error", 1), ("warning", 1, "", False)], [("warning", (1,))]),
        (
            [("warning", 2, "", False), ("error", 1), ("error", 1, ", ended"), ("warning", 2)],
            [("error", (1,)), ("warning", (2,))],
        ),
    ],
    ids=["slow, then stuck", "updated", "cleared", "with the summary"],
)
def test_the_last_state_that_run_printed_counts(tmp_path, printed, expected):
    text = "".join(printed_by_run(*heading) for heading in printed)
    findings = [found.finding for found in explained(tmp_path / "job.log", text).findings]
    assert [(finding.severity, finding.ranks) for finding in findings] == expected


@pytest.mark.parametrize(("words", "problem"), [("", "stall"), (", exited-early", None)])
def test_an_exception_is_the_cause_only_if_the_missing_rank_is_gone(tmp_path, words, problem):
    exception = '1:   File "/j.py", line 3, in f\n1: KeyError: 5\n'
    text = exception + printed_by_run("error", 1, words)
    assert explained(tmp_path / "job.log", text).ending.problem == problem
