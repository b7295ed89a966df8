"""The formats for CI systems: JUnit, SARIF, GitHub annotations and Markdown."""

import functools
import json
import os
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA, FORKGUARD, HEALTHY_MPI, PYTHON, line_of
from support.readers import (
    Markdown,
    junit_cases,
    junit_failures,
    marked_lines,
    sarif_place,
    sarif_run,
    workflow_commands,
)

from forkguard._util.text import printable
from forkguard.diagnosis import merge
from forkguard.diagnosis.logs.explanation import explain
from forkguard.diagnosis.logs.reader.quotes import Quote
from forkguard.diagnosis.model import BaselineEntry
from forkguard.records import reader
from forkguard.records.sites import Frame
from forkguard.render import explanation_json, explanation_text, report_json, report_text
from forkguard.render.formats import FORMATS

pytestmark = pytest.mark.readers

CI_FORMATS = [name for name in FORMATS if name not in ("text", "json", "html")]
FORK = "reap(os.fork())"
JOB = f"import forkguard\nforkguard.mark_hazard()\n{FORK}  # blame\n"
STALL = DATA / "samples/records-format-1-stall"
ABORT_LOG = DATA / "logs/efa-abort-mpirun-tagged.log"


def record(sandbox, job, *flags):
    (sandbox.directory / ".git").mkdir(exist_ok=True)
    run = [FORKGUARD, "run", "--out", sandbox.out, "--assume", "efa", *flags]
    return sandbox.run(*run, PYTHON, job)


def in_every_format(sandbox, *words, status, **options):
    """Return each format's output, and check that each agrees with the exit status."""
    texts = {}
    for name in CI_FORMATS:
        result = sandbox.run(FORKGUARD, *words, "--format", name, **options)
        assert result.returncode == status
        texts[name] = result.stdout
    fails = status != 0
    assert bool(junit_failures(texts["junit"])) == fails
    assert any(r["level"] == "error" for r in sarif_run(texts["sarif"])["results"]) == fails
    assert any(command.name == "error" for command in workflow_commands(texts["github"])) == fails
    assert Markdown(texts["markdown"]).text.startswith(
        f"forkguard: check {'failed' if fails else 'passed'}"
    )
    return texts


def sarif_results(sandbox, **options):
    report = sandbox.run(FORKGUARD, "report", sandbox.out, "--format", "sarif", **options)
    return sarif_run(report.stdout)["results"]


def test_a_fork_is_marked_at_its_line_from_any_directory(sandbox):
    job = sandbox.script(JOB, "src/my job.py")
    record(sandbox, job)
    texts = in_every_format(sandbox, "report", sandbox.out, status=1, cwd=job.parent)
    file, line = "src/my job.py", line_of(job)
    assert marked_lines(texts["github"]) == [(file, line)]
    (result,) = sarif_run(texts["sarif"])["results"]
    assert (result["ruleId"], sarif_place(result)) == ("efa-fork-abort", (file, line))
    assert result["properties"]["assumed"] == "efa"
    (case,) = junit_failures(texts["junit"])
    assert case.name == f"efa-fork-abort at {file}:{line} in <module>"
    assert f"Fails: {case.name}" in Markdown(texts["markdown"]).text
    assert all(FORK in text and "posix_spawn" in text for text in texts.values())


def test_a_finding_below_the_level_is_shown_and_does_not_fail(sandbox):
    job = sandbox.script(JOB)
    record(sandbox, job)
    texts = in_every_format(sandbox, "report", sandbox.out, "--fail-on", "never", status=0)
    assert marked_lines(texts["github"], "warning") == [("job.py", line_of(job))]
    assert all(FORK in text for text in texts.values())


def test_a_warning_fails_only_when_asked_to(sandbox):
    log = DATA / "logs/ompi-warning-at-import.log"
    in_every_format(sandbox, "explain", log, status=0)
    in_every_format(sandbox, "explain", log, "--fail-on", "warning", status=1)


def test_an_accepted_finding_is_shown_as_such(sandbox):
    record(sandbox, sandbox.script(JOB))
    texts = in_every_format(sandbox, "report", sandbox.out, "--allow", "job", status=0)
    (result,) = sarif_run(texts["sarif"])["results"]
    assert [one["justification"] for one in result["suppressions"]] == ["accepted by the rule job"]
    assert junit_cases(texts["junit"])[0].is_skipped
    assert not workflow_commands(texts["github"])
    assert sarif_run(texts.pop("code-scanning"))["results"] == []
    assert all("by the rule job" in text for text in texts.values())


def test_a_clean_run_is_a_passing_test_and_not_an_empty_file(sandbox):
    record(sandbox, sandbox.script(JOB.replace(FORK, "")))
    texts = in_every_format(sandbox, "report", sandbox.out, status=0)
    assert [case.is_passed for case in junit_cases(texts["junit"])] == [True]
    assert all("No findings" in text for text in texts.values())


@pytest.mark.parametrize(("level", "status"), [("error", 1), ("never", 0)])
def test_a_run_that_never_reached_the_hazard_says_so(sandbox, level, status):
    record(sandbox, sandbox.script(FORK))
    texts = in_every_format(sandbox, "report", sandbox.out, "--fail-on", level, status=status)
    assert not sarif_run(texts["sarif"])["invocations"][0]["executionSuccessful"]
    assert all("No process started MPI" in text for text in texts.values())


def test_an_unread_log_fails_beside_a_healthy_one(sandbox):
    healthy = DATA / "logs/healthy-efa-job.log"
    in_every_format(sandbox, "explain", healthy, status=0)
    texts = in_every_format(sandbox, "explain", healthy, "absent.log", status=2)
    assert all("absent.log" in text for text in texts.values())


def test_a_stall_is_shown_with_its_stacks(sandbox):
    (finding,) = sandbox.report(STALL)["findings"]
    texts = in_every_format(sandbox, "report", STALL, "--fail-on", "warning", status=1)
    (result,) = sarif_run(texts["sarif"])["results"]
    assert (result["ruleId"], sarif_place(result)[1]) == ("stall", finding["where"]["line"])
    assert all(finding["title"] in text and "python " in text for text in texts.values())


@pytest.mark.mpi
def test_a_restart_is_marked_at_its_line(sandbox):
    body = "from mpi4py import MPI\nos.execv(sys.executable, ['python', '-c', 'import mpi4py.MPI'])"
    job = sandbox.script(body)
    sandbox.guard("mpirun", "-n", 2, PYTHON, job, env=HEALTHY_MPI)
    texts = in_every_format(sandbox, "report", sandbox.out, "--fail-on", "warning", status=1)
    assert ("job.py", line_of(job, "execv")) in marked_lines(texts["github"])
    assert all("exec-after-mpi-init" in text for text in texts.values())


@pytest.mark.parametrize("log", sorted((DATA / "logs").glob("*.log")), ids=lambda log: log.stem)
def test_every_finding_of_a_log_is_in_every_format(log):
    explanation = explain([str(log)])
    outcome = explanation_text.outcome_of(explanation, "warning")
    problems = [found.finding.problem for found in explanation.findings]
    cases = junit_failures(FORMATS["junit"](outcome))
    assert [case.result[0].type for case in cases] == problems
    results = sarif_run(FORMATS["sarif"](outcome))["results"]
    assert [result["ruleId"] for result in results] == problems
    assert len(workflow_commands(FORMATS["github"](outcome))) == len(problems)
    assert Markdown(FORMATS["markdown"](outcome)).tags.count("h3") == len(problems)


def test_fingerprints_survive_moved_lines_and_another_checkout(sandbox):
    def fingerprints(checkout, padding):
        job = sandbox.script(f"{padding}{JOB}{padding}{FORK}\n", f"{checkout}/job.py")
        (job.parent / ".git").mkdir()
        record(sandbox, job)
        shutil.rmtree(sandbox.directory / ".git")
        return [result["partialFingerprints"] for result in sarif_results(sandbox, cwd=job.parent)]

    first, second = fingerprints("here", "")
    assert first != second
    assert fingerprints("there", "\n\n") == [first, second]


def test_an_installed_copy_is_marked_in_the_repository_only_if_the_line_is_the_same(sandbox):
    record(sandbox, sandbox.script(JOB, "env/site-packages/trainer/data.py"))
    original = sandbox.script(JOB, "src/trainer/data.py")
    assert sarif_place(*sarif_results(sandbox)) == ("src/trainer/data.py", line_of(original))
    sandbox.script(JOB.replace(FORK, "pass"), "src/trainer/data.py")
    assert sarif_place(*sarif_results(sandbox))[0].startswith("file:///")


def test_a_bundle_writes_every_format(sandbox):
    sandbox.run(FORKGUARD, "bundle", "fg")
    for name in CI_FORMATS:
        words = ["report", STALL, "--format", name]
        bundled = sandbox.run(PYTHON, "-IS", "fg/libexec/forkguard", *words)
        assert "stall" in bundled.stdout


@functools.lru_cache(maxsize=None)
def sample_report(directory):
    return merge.merge(str(directory), reader.read_directory(str(directory)))


@functools.lru_cache(maxsize=None)
def sample_explanation():
    return explain([str(ABORT_LOG)])


def test_markdown_of_very_many_findings_fits_in_an_issue():
    report = sample_report(DATA / "samples/records-format-1")
    many = report._replace(findings=report.findings[:1] * 1000)
    text = FORMATS["markdown"](report_text.outcome_of(many, "error"))
    assert len(text) < 65536
    assert "780 more" in text


PIECES = [
    *("<script>", "]]>", "::error::", "##[error]", "#", "[", "`", "```", "~~~", "\n", "\r", " "),
    *(
        "'",
        '"',
        "\x1b[31m",
        "\x00",
        "\udcff",
        "\ud800",
        "\uffff",
        "\u2028",
        "\x85",
        "%0A",
        ",line=9",
    ),
    *("{0}", "[a](b)", "@name", "www.example.com", "&amp;", "*", "_", "|", "\\", "<!--", "\xa0"),
]
HOSTILE = st.lists(st.sampled_from(PIECES) | st.characters(), min_size=1, max_size=6).map("".join)


def outcomes_containing(text):
    """Put the text into every field of a report and an explanation that a job controls."""
    frame = Frame(f"a{text}.py".replace("/", "_"), 7, text)
    report = sample_report(DATA / "samples/records-format-1")
    forked, stalled = report.findings[0], sample_report(STALL).findings[0]
    first = forked.fork.first._replace(
        source=text, through=text, host=text, python_stack=(frame, frame)
    )
    common = {"where": frame, "title": text, "advice": forked.advice._replace(why=(text, text))}
    forked = forked._replace(fork=forked.fork._replace(where=frame, first=first), **common)
    stalled = stalled._replace(line=text, **common)
    report = report._replace(
        findings=(forked, stalled, forked._replace(accepted=f"the rule {text}")),
        notes=(text,),
        assumed=text,
        stale=(BaselineEntry("stall", text, text, text),),
    )
    explanation = sample_explanation()
    found = explanation.findings[0]
    quotes = (Quote(text, 1, text),) * 2
    advice = explanation.ending.advice._replace(headline=text, why=(text,))
    ending = explanation.ending._replace(advice=advice, quotes=quotes, source=text, problem=None)
    report = report._replace(ending=ending)
    explanation = explanation._replace(
        logs=(text, text),
        unread=((text, text),),
        ending=ending,
        findings=(found._replace(finding=found.finding._replace(**common), quotes=quotes),),
    )
    for printed in (
        report_text.render(report, verbose=True),
        report_text.summarise(report),
        report_json.render(report),
        explanation_text.render(explanation),
        explanation_text.render(explanation._replace(logs=(text,), findings=())),
        explanation_json.render(explanation),
    ):
        assert not workflow_commands(printed)
    return frame, [
        report_text.outcome_of(report, "warning", verbose=True),
        explanation_text.outcome_of(explanation, "warning"),
    ]


@settings(max_examples=60)
@given(HOSTILE)
def test_text_from_the_job_is_escaped_in_every_format(text):
    frame, outcomes = outcomes_containing(text)
    shown = printable(text)
    for outcome in outcomes:
        texts = {name: FORMATS[name](outcome) for name in CI_FORMATS}
        failing = sum(item.fails for item in outcome.items)
        for name, written in texts.items():
            assert not set(written.encode()) & {*range(10), *range(11, 32), 127}
            assert name == "github" or not workflow_commands(written)

        gap, *marks = workflow_commands(texts["github"])
        assert [command.name for command in (gap, *marks)] == ["error"] * (failing + 1)
        for mark in marks:
            assert mark.properties.keys() == {"file", "line", "title"}
            assert shown in mark.message
            assert (mark.properties["file"], mark.properties["line"]) == (
                printable(frame.file),
                "7",
            )

        cases = junit_failures(texts["junit"])
        assert len(cases) == failing + 1
        assert cases[0].result[0].message == shown.replace("\uffff", "\\uffff")

        results = sarif_run(texts["sarif"])["results"]
        assert len(results) == len(outcome.items) + 1
        assert results[0]["locations"][0]["logicalLocations"][0]["name"] == shown
        assert "\ud800" in text or sarif_place(results[0]) == (frame.file, 7)

        page = Markdown(texts["markdown"])
        assert set(page.tags) <= {"h2", "h3", "p", "strong", "pre", "code", "ul", "li"}
        assert (page.tags.count("h3"), page.tags.count("strong")) == (failing, 1)
        assert page.tags.count("pre") == failing + bool(outcome.notes)
        assert shown in page.text


@pytest.mark.parametrize("mode", ["log", "raise"])
def test_a_real_job_with_hostile_names_gives_a_runner_no_command(sandbox, mode):
    name = os.fsdecode(
        b"a\n::error::b ##[error]c ##vso[d]##teamcity[e] <script>]]>`\x1b[31m\xff,%0A.py"
    )
    body = f"try:\n    {FORK}\nexcept RuntimeError as error:\n    print(error)"
    job = sandbox.script(JOB.replace(FORK, body), name)
    result = record(sandbox, job, "--mode", mode)
    assert "forkguard:   at " in result.stderr
    assert "##\\x5berror]c ##vso\\x5bd]##teamcity\\x5be]" in result.stderr
    assert not workflow_commands(result.stdout + result.stderr)

    texts = in_every_format(sandbox, "report", sandbox.out, status=1)
    for text in (result.stdout, result.stderr, *texts.values()):
        assert "##vso[" not in text and "##teamcity[" not in text
    line = line_of(job, "os.fork")
    assert len(workflow_commands(texts["github"])) == 1
    assert marked_lines(texts["github"]) == [(printable(name), line)]
    assert sarif_place(*json.loads(texts["sarif"])["runs"][0]["results"]) == (name, line)
