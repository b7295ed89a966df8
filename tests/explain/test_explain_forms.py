"""However a log was collected, saved or pasted, its diagnosis is the same."""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA
from xopen import xopen

from forkguard.diagnosis.logs.explanation import explain
from forkguard.diagnosis.logs.reader import files
from forkguard.diagnosis.logs.reader.excerpts import ExcerptFinder, Extractor
from forkguard.diagnosis.logs.reader.text import CHUNK_SIZE
from forkguard.diagnosis.logs.scan import CLUE_PHRASES, MESSAGE_PHRASES
from forkguard.render import explanation_json, explanation_text

LOGS = DATA / "logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())
FILLER = "reading the next shard of the data set from disk\n"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def formatted(pattern):
    """Put each line into a format whose other fields vary, as they do in a real log."""

    def convert(text):
        hosts, levels = (
            itertools.cycle(["a7f", "bkq"]),
            itertools.cycle(["INFO", "INFO", "WARNING"]),
        )
        fields = zip(text.splitlines(), itertools.count(7, 3), hosts, levels)
        return "".join(
            pattern.format(line, n=n, host=host, level=level, t=f"10:00:{n % 60:02}") + "\n"
            for line, n, host, level in fields
        )

    return convert


def as_csv(text):
    table = io.StringIO()
    csv.writer(table).writerows([("time", "message"), *enumerate(text.splitlines(), 1772359200000)])
    return table.getvalue()


def zstd(data):
    packed = io.BytesIO()
    with xopen(packed, "wb", format="zst", threads=0) as file:
        file.write(data)
    return packed.getvalue()


def cut_at(width):
    return each_line(lambda line: "\n".join(re.findall(f".{{1,{width}}}", line)))


def docker(line):
    record = {"log": line + "\n", "stream": "stderr", "time": "2024-08-19T03:12:44Z"}
    return json.dumps(record).replace("<", "\\u003c")


COLLECTORS = {
    "aws logs tail": "2026-03-01T{t}.000000+00:00 myjob-{host}/algo-1-1772359200 {}",
    "CloudWatch text": "EVENTS\t17723592005{n:02}\t{}\t1772359200000",
    "gh run view": "test\tRun step 2\t2026-03-01T{t}.0000000Z {}",
    "GitLab": "2026-03-01T{t}.000000Z 01E {}",
    "logging": "2026-03-01 {t},123 - launcher.{host} - {level} - {}",
    "logging's default": "{level}:root:{}",
    "logging with a line number": "2026-03-01 {t},123 {level} launch.py:{n}: {}",
    "Airflow": "[2026-03-01T{t}.123+0000] {{subprocess.py:{n}}} {level} - {}",
    "loguru": "2026-03-01 {t}.123 | {level:8} | __main__:run:{n} - {}",
    "glog": "I0301 {t}.123456 {n:5} launch.py:{n}] {}",
    "gcloud": "{level}\t2026-03-01 {t} +0000\tworkerpool0-0\t{}",
    "stern": "trainer-{host}-x pytorch {}",
    "Swarm": "job.1.{host}@node1    | {}",
    "Heroku": "2026-03-01T{t}.000000+00:00 app[worker.1]: {}",
    "journal of a unit called forkguard": "Mar  1 {t} node7 forkguard[512]: {}",
    "grep -n": "{n}:{}",
    "a time at the end": "{} [2026-03-01 {t}]",
    "cat -n": "{n:6}\t{}",
    "a name in brackets": "[train ({host})] {}",
}
FORMS = {
    **{name: formatted(pattern) for name, pattern in COLLECTORS.items()},
    "a collector's banner": lambda text: "$ fetch\n" + formatted(COLLECTORS["GitLab"])(text),
    "CSV": as_csv,
    "logfmt": each_line(lambda line: f"time=10:00:00 level=info msg={json.dumps(line)} pod=a"),
    "colour with colons": each_line(lambda line: f"\x1b[38:5:196m{line}\x1b[0m"),
    "timestamps": prefixed("2024-08-19T03:12:44.120Z "),
    "bracketed time": prefixed("[2024-08-19 03:12:44,120] "),
    "ctime": prefixed("Mon Aug 19 03:12:44 2024 "),
    "journal": prefixed("Aug 19 03:12:44 node7 train[512]: "),
    "container runtime": prefixed("2024-08-19T03:12:44.120394Z stderr F "),
    "compose": prefixed("trainer_1  | "),
    "pdsh": prefixed("10.0.0.7: "),
    "mail": prefixed("> "),
    "colour": each_line(lambda line: f"\x1b[34m{line}\x1b[0m"),
    "escaped colour": each_line(lambda line: f"#033[34m{line}#033[0m#015"),
    "literal ^M": each_line(lambda line: line + "^M"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "double spaced": lambda text: text.replace("\n", "\n\n"),
    "indented": prefixed("    "),
    "joined": lambda text: text.replace("\n", " "),
    "joined with timestamps": lambda text: prefixed("2024-08-19 03:12:44 ")(text).replace(
        "\n", " "
    ),
    "repr": repr,
    **{f"cut at {width}": cut_at(width) for width in (50, 61, 72, 80, 120)},
    **{
        f"folded at {width}": each_line(
            lambda line, width=width: textwrap.fill(line, width, break_on_hyphens=False)
        )
        for width in (60, 80)
    },
    "docker JSON": each_line(docker),
    "JSON with its own key": each_line(lambda line: json.dumps({"t": 5, "output": line})),
    "indented JSON": lambda text: json.dumps(
        {"events": [{"timestamp": 1, "message": line} for line in text.splitlines()]}, indent=2
    ),
    "BOM": lambda text: text.encode("utf-8-sig"),
    **{
        name: lambda text, name=name: text.encode(name)
        for name in ("utf-16", "utf-16-be", "utf-32")
    },
    "invalid UTF-8": lambda text: b"caf\xe9 \xff\xfe\n" + text.encode(),
    "a run of NUL": lambda text: bytes(9000) + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    **{
        f"bzip2 -{level}": lambda text, level=level: bz2.compress(text.encode(), level)
        for level in (1, 5, 9)
    },
    "zstd in two frames": lambda text: zstd(text[:99].encode()) + zstd(text[99:].encode()),
    "truncated under the job": lambda text: bytes(2 * CHUNK_SIZE) + text.encode(),
    "xz": lambda text: lzma.compress(text.encode()),
    "deep in a long log": lambda text: FILLER * 21_380 + text + FILLER * 3000,
}


def explained(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return explain([str(path)])


def blamed(explanation):
    return [(found.finding.problem, list(found.finding.ranks)) for found in explanation.findings]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", EXPECTED)
def test_every_form_gives_the_same_findings(tmp_path, name, form):
    text = (LOGS / name).read_text()
    expected = [(problem, EXPECTED[name]["ranks"]) for problem in EXPECTED[name]["problems"]]
    assert blamed(explained(tmp_path / "job.log", FORMS[form](text))) == expected


@pytest.mark.parametrize(
    "prefix",
    [
        "{}: ",
        " {}: ",
        "[{}] ",
        "[{}]<stderr>:",
        "[rank{}]: ",
        "rank {}: ",
        "[default{}]:",
        "0: [rank{}]: ",
    ],
)
def test_launcher_prefixes(tmp_path, prefix):
    text = (LOGS / "efa-abort-mpirun-tagged.log").read_text().partition("-----")[0]
    text = re.sub(r"^\[1,(\d)\]<\w+>:", lambda tag: prefix.format(tag[1]), text, flags=re.M)
    assert blamed(explained(tmp_path / "job.log", text))[0] == ("efa-fork-abort", [3])


@pytest.mark.parametrize("collector", COLLECTORS)
def test_a_collector_hides_neither_unlabelled_lists_nor_progress(tmp_path, collector):
    stall = "waiting for remainder of ranks\nMissing ranks:\n5: [a]\n6: [a]\n"
    steps = "".join(f"step {n} {what}\n" for n in range(9) for what in ("loss", "lr", "saved"))
    for text, severity in ((stall, "error"), (stall + steps, "warning")):
        (found,) = explained(tmp_path / "job.log", formatted(COLLECTORS[collector])(text)).findings
        assert (found.finding.ranks, found.finding.severity) == ((5, 6), severity)


@pytest.mark.parametrize(
    "pattern",
    [*COLLECTORS.values(), "10:00:00 INFO launcher:{n}: {}", "node1:512:600 [3] NCCL WARN {}"],
)
def test_no_number_in_a_prefix_is_taken_for_a_rank(tmp_path, pattern):
    text = formatted(pattern)(
        "starting\nthe EFA provider is operating in\nYour job will now abort\n"
    )
    assert blamed(explained(tmp_path / "job.log", text)) == [("efa-fork-abort", [])]


@pytest.mark.parametrize(
    ("name", "beside", "rank"),
    [
        ("rank-3.log", "", 3),
        ("rank_03.stderr.log.gz", "", 3),
        ("log_rank3.txt", "", 3),
        ("workerlog.3", "", 3),
        ("rank.3/stderr", "", 3),
        ("train_rank3.log", "train_rank0.log", 3),
        ("node2-rank-11-pid77.err", "node1-rank-00-pid5.err", 11),
        ("task-3.out", "task-0.out", 3),
        ("lora_rank16.log", "lora_rank8.log", None),
        ("lora_rank16/stderr", "", None),
        ("sft-rank-64-lr1e-4.out", "rank-0.out", None),
        ("rank-64-lr1e-4.out", "", None),
        ("rank8_lr0.001.log", "", None),
        ("train-task-202603.log", "", None),
        ("task-202603.log", "", None),
        ("local_rank3.log", "local_rank0.log", None),
    ],
)
def test_the_rank_in_a_file_name(tmp_path, name, beside, rank):
    (tmp_path / beside).touch()
    assert files.rank_in_path(str(tmp_path / name)) == rank


def test_quotes_of_a_csv_export_do_not_hide_the_first_death(tmp_path):
    text = "[1,1]<stderr>:the EFA provider is operating in\n  Process name: [[9,1],2]\n"
    text += "  Exit code:    1\nmpirun ended\n"
    assert explained(tmp_path / "job.csv", as_csv(text)).findings[0].quotes[0].text.endswith("in")
    assert explained(tmp_path / "job.csv", as_csv(text.split("\n", 1)[1])).ending.ranks == (2,)


def test_many_interleaved_ranks_are_all_counted(tmp_path):
    lines = re.findall(r"^11: (.*)", (LOGS / "fork-enomem-srun.log").read_text(), re.M)
    text = "".join(f"{rank:4}: {line}\n" for line in lines for rank in range(600))
    (found,) = explained(tmp_path / "job.log", text).findings
    assert (found.finding.ranks, found.finding.total) == (tuple(range(600)), 600)


@pytest.mark.long
def test_a_flood_is_sampled_and_hides_nothing_else(tmp_path):
    flood = "[1,0]<stderr>:Horovod has been shut down. " + "Details follow. " * 40 + "\n"
    abort = (LOGS / "efa-abort-mpirun-tagged.log").read_text()
    explanation = explained(tmp_path / "job.log", flood * 8000 + abort + flood * 2000)
    assert blamed(explanation)[0] == ("efa-fork-abort", [3])
    assert explanation.findings[0].quotes[0].line == 8008
    assert not explanation.counts_are_exact


def test_a_long_line_is_quoted_around_the_match(tmp_path):
    text = "x " * CHUNK_SIZE + "sh: fork: Cannot allocate memory " + "y " * 99_000
    ((quote,),) = [found.quotes for found in explained(tmp_path / "job.log", text).findings]
    assert quote.line == 1 and "fork: Cannot allocate" in quote.text and len(quote.text) < 250


@settings(max_examples=40)
@given(st.lists(st.integers(0, 5999), max_size=6), st.integers(700, 90_000))
def test_excerpts_hold_every_match_under_its_own_number(marked, chunk_size):
    lines = [f"{n} " + ("a needle" if n in marked else "hay " * 9) for n in range(6000)]
    data = "\n".join(lines)
    chunks = [data[at : at + chunk_size] for at in range(0, len(data), chunk_size)]
    read = {
        number: line
        for excerpt in ExcerptFinder(["a needle"], []).find(chunks)
        for number, line in enumerate(excerpt.text.splitlines(), excerpt.first_line - 1)
    }
    assert all(lines[number] == line for number, line in read.items())
    assert {0, *marked, 5999} <= set(read)


def test_the_search_finds_every_phrase_even_inside_another():
    phrases = sorted({*MESSAGE_PHRASES, *CLUE_PHRASES})
    for phrase in phrases:
        chunks = ["-\n" * 20_000, f"{phrase}\n", "-\n" * 20_000]
        seen = []
        extractor = Extractor(phrase, lambda buffer, *_, seen=seen: seen.append(1) or buffer)
        excerpts = list(ExcerptFinder(phrases, []).find(chunks, extractor))
        assert seen and any(phrase in excerpt.text for excerpt in excerpts)


SAMPLE_LINES = sorted(
    {line for name in EXPECTED for line in (LOGS / name).read_text().splitlines()}
)


@pytest.mark.long
@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(SAMPLE_LINES), st.integers(0, 250), st.text(max_size=4))))
def test_any_mix_of_lines_gives_printable_text_and_true_line_numbers(tmp_path_factory, parts):
    text = "start\n" + "".join(f"{line[:end]}{junk}\n" for line, end, junk in parts)
    explanation = explained(tmp_path_factory.getbasetemp() / "mixed.log", text)
    assert explanation_text.render(explanation).replace("\n", "").count("\x1b") == 0
    for finding in json.loads(explanation_json.render(explanation))["findings"]:
        assert all(1 < quote["line"] <= text.count("\n") for quote in finding["quotes"])
