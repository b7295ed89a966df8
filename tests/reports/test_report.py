"""`forkguard report`, on stored samples and on damaged records."""

import json
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, FORKGUARD, PYTHON, validate, where

from forkguard._util.text import printable, ranks_phrase
from forkguard.diagnosis import merge
from forkguard.records import reader
from forkguard.render import report_json, report_text
from forkguard.render.formats import FORMATS

SAMPLE = DATA / "samples/records-format-1"
RANK_1 = next(path for path in sorted(SAMPLE.iterdir()) if b'"rank":1' in path.read_bytes())


@pytest.fixture
def sample(sandbox):
    shutil.copytree(SAMPLE, sandbox.out)
    return sandbox.out / RANK_1.name


def test_format_1_opens_whole(sandbox, sample):
    report = sandbox.report()
    (finding,) = report["findings"]
    assert finding["where"] == {"file": "/home/me/pool_job.py", "line": 16, "function": "main"}
    assert (finding["problem"], finding["ranks"], finding["count"]) == ("efa-fork-abort", [0, 1], 2)
    assert "Open MPI loaded it at pool_job.py:5." in finding["evidence"]
    assert [(fork["verdict"], fork["count"]) for fork in report["forks"]] == [
        ("safe", 2),
        ("will-abort", 2),
    ]
    assert report["coverage"]["processes"] == 3
    assert report["notes"] == []
    assert len(sandbox.records("process")) == 3, "and each line fits the schema"


def test_format_1_opens_whole_with_runs_in_its_names(sandbox):
    report = sandbox.report(DATA / "samples/records-format-1-named")
    coverage = report["coverage"]
    assert (report["forks"][0]["count"], coverage["unlisted_forks"]) == (2, 8)
    assert coverage["unguarded"][0]["cause"].startswith("env removed LD_PRELOAD")


def test_the_first_releases_unlisted_and_unguarded_records_are_read(sandbox, sample):
    header = json.loads(sample.read_text().splitlines()[0])
    note = {key: header[key] for key in ("time_us", "format", "run", "host")}
    note.update(type="unguarded", pid=1, program="/bin/su", reason="is setuid", is_helper=True)
    sandbox.write("records/unguarded-0123456789abcdef.jsonl", f"{json.dumps(note)}\n")
    with sample.open("a") as file:
        file.write('{"type":"unlisted","time_us":1,"count":7}\n')
    report = sandbox.report()
    assert (report["coverage"]["unlisted_forks"], report["blind"]) == (7, None)
    assert report["coverage"]["unguarded"][0]["program"] == "/bin/su"


def test_safe_forks_are_listed_by_verbose_only(sandbox, sample):
    assert "safe: " not in sandbox.run(FORKGUARD, "report", sandbox.out).stdout
    assert "safe: " in sandbox.run(FORKGUARD, "report", "-v", sandbox.out).stdout


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--fail-on", "never"], 0)])
def test_every_format_has_the_finding_and_the_same_exit_status(sandbox, format_name, flags, status):
    result = sandbox.run(FORKGUARD, "report", SAMPLE, "--format", format_name, *flags)
    assert (result.returncode, result.stderr) == (status, "")
    assert "efa-fork-abort" in result.stdout


@pytest.mark.parametrize(
    ("words", "package"),
    [(["report", SAMPLE, "--format", "html"], "jinja2"), (["completion", "bash"], "shtab")],
)
def test_a_bundle_names_the_package_that_it_lacks(sandbox, words, package):
    sandbox.run(FORKGUARD, "bundle", "fg")
    result = sandbox.run("fg/bin/forkguard", *words)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert f"needs {package}" in line


def test_a_truncated_record_is_skipped_and_reported(sandbox, sample):
    sample.write_bytes(sample.read_bytes()[:-40])
    report = sandbox.report()
    assert report["findings"][0]["ranks"] == [0]
    assert report["coverage"]["ranks_seen"] == [0, 1]
    assert report["coverage"]["damaged_lines"] == 1
    assert "Skipped 1 damaged line" in sandbox.run(FORKGUARD, "report", sandbox.out).stdout


def test_forks_are_read_after_a_damaged_first_line(sandbox, sample):
    sample.write_bytes(b"\0\xff" + sample.read_bytes())
    assert sandbox.finding()["ranks"] == [0, 1]


def test_ranks_that_were_not_seen_are_named(sandbox, sample):
    sample.unlink()
    assert sandbox.report()["notes"] == [
        "Nothing is known of rank 1: unguarded, or recording elsewhere."
    ]


def test_a_newer_format_is_not_misread(sandbox, sample):
    sample.write_bytes(sample.read_bytes().replace(b'"format":1', b'"format":99'))
    report = sandbox.report()
    assert report["coverage"]["ranks_seen"] == [0]
    assert "format 99, which needs a newer forkguard" in report["notes"][-1]


def test_a_reused_directory_reports_its_last_run(sandbox, sample):
    sandbox.guard("true")
    report = sandbox.report()
    assert report["findings"] == []
    assert "Left out 1 earlier run" in report["notes"][0]
    assert len(sandbox.report(sandbox.out, "--all")["findings"]) == 1


def test_ranks_with_run_ids_of_their_own_are_one_job(sandbox, sample):
    run = json.loads(sample.read_text().splitlines()[0])["run"]
    for path in sandbox.out.iterdir():
        if b'"rank":null' in path.read_bytes():
            path.unlink()
    sample.write_text(sample.read_text().replace(run, "job-000000000001"))
    assert sandbox.finding()["ranks"] == [0, 1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing"], "No such file"),
        (["/etc/passwd"], "Not a directory"),
        (["."], "no records"),
        (["other"], "no records"),
        (["broken"], "node7-1-1.jsonl"),
        ([], "no run is recorded"),
        ([".", "--format", "yaml"], "yaml"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(sandbox, words, cause):
    sandbox.write("other/data.jsonl", '{"text": "not ours"}\n')
    sandbox.write("broken/node7-1-1.jsonl", "not JSON\n")
    result = sandbox.run(FORKGUARD, "report", *words)
    assert (result.returncode, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    assert cause in line


def test_a_closed_pipe_prints_no_error(sandbox, sample):
    reading, writing = os.pipe()
    os.close(reading)
    assert sandbox.run(FORKGUARD, "report", sandbox.out, stdout=writing).stderr == ""


def test_hostile_names_stay_text(sandbox, efa):
    name = os.fsdecode(b'a "b"\n\x1b[31m\xff\xc2\x9b.py')
    job = sandbox.script("start_fabric()\nos.fork()  # \x1b]0;title\x07", name)
    result = sandbox.guard(PYTHON, job, mode="abort", stack=efa)
    text = sandbox.run(FORKGUARD, "report", "-v", sandbox.out, env={"PYTHONIOENCODING": "ascii"})
    for output in (result.stderr, text.stdout):
        assert 'a "b"\\x0a\\x1b[31m\\xff' in output
        assert output.replace("\n", "").isprintable()
    assert all(line.startswith("forkguard") for line in result.stderr.splitlines())
    assert where(sandbox.finding())[0] == str(job)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4) | st.just(2**62),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def render_file(directory, content):
    (directory / "node7-1-1.jsonl").write_bytes(content)
    report = merge.merge(str(directory), reader.read_directory(str(directory)))
    assert report_text.render(report, verbose=True).startswith("Records in ")
    return json.loads(report_json.render(report))


@given(cut=st.integers(0, RANK_1.stat().st_size))
def test_a_file_cut_anywhere_gives_a_valid_report(tmp_path_factory, cut):
    kept = RANK_1.read_bytes()[:cut]
    report = render_file(tmp_path_factory.mktemp("cut"), kept)
    validate(report, "report")
    is_whole = not kept or kept.endswith(b"\n") or RANK_1.read_bytes()[cut] == ord("\n")
    assert report["coverage"]["damaged_lines"] == (0 if is_whole else 1)


@pytest.mark.long
@given(data=st.data())
def test_a_field_of_any_wrong_type_damages_at_most_its_line(tmp_path_factory, data):
    lines = [json.loads(line) for line in RANK_1.read_text().splitlines()]
    line = lines[data.draw(st.sampled_from([0, -1]))]
    line[data.draw(st.sampled_from(sorted(line)))] = data.draw(JSON_VALUES)
    report = render_file(
        tmp_path_factory.mktemp("edit"), "\n".join(map(json.dumps, lines)).encode()
    )
    assert report["coverage"]["damaged_lines"] <= 1


@given(st.text(st.characters()))
def test_printable_leaves_nothing_that_controls_a_terminal(text):
    shown = printable(text)
    assert len(shown.splitlines()) <= 1
    assert not any(byte < 0x20 or byte == 0x7F for byte in shown.encode())


@pytest.mark.parametrize(
    ("ranks", "phrase"),
    [
        ([3], "rank 3"),
        ([1, 0], "ranks 0, 1"),
        ([0, 1, 2, 7], "ranks 0-2, 7"),
        (range(0, 2000, 2), "ranks 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22 and 988 more"),
    ],
)
def test_ranks_phrase(ranks, phrase):
    assert ranks_phrase(ranks) == phrase
