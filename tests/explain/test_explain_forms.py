"""However a log was collected, saved or pasted, its diagnosis is the same."""

import bz2
import gzip
import json
import lzma
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DATA

from forkguard.diagnosis.logs import files, search
from forkguard.diagnosis.logs.excerpts import Cutter
from forkguard.diagnosis.logs.explanation import explain
from forkguard.diagnosis.logs.reading import CLUE_PHRASES, MESSAGE_PHRASES
from forkguard.render import explanation_json, explanation_text

LOGS = DATA / "logs"
EXPECTED = json.loads((LOGS / "expected.json").read_text())
FILLER = "reading the next shard of the data set from disk\n"


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines())


def prefixed(prefix):
    return each_line(lambda line: prefix + line)


def cut_at(width):
    return each_line(lambda line: "\n".join(re.findall(f".{{1,{width}}}", line)))


def docker(line):
    record = {"log": line + "\n", "stream": "stderr", "time": "2024-08-19T03:12:44Z"}
    return json.dumps(record).replace("<", "\\u003c")


FORMS = {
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
    "a hole": lambda text: bytes(9000) + text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip of UTF-16": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "buried": lambda text: FILLER * 21_380 + text + FILLER * 3000,
}


def explained(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return explain([str(path)])


def gist(explanation):
    return [(found.finding.problem, list(found.finding.ranks)) for found in explanation.findings]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", EXPECTED)
def test_form_changes_nothing(tmp_path, name, form):
    text = (LOGS / name).read_text()
    expected = [(problem, EXPECTED[name]["ranks"]) for problem in EXPECTED[name]["problems"]]
    assert gist(explained(tmp_path / "job.log", FORMS[form](text))) == expected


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
    assert gist(explained(tmp_path / "job.log", text))[0] == ("efa-fork-abort", [3])


def test_many_interleaved_ranks_are_all_counted(tmp_path):
    lines = re.findall(r"^11: (.*)", (LOGS / "fork-enomem-srun.log").read_text(), re.M)
    text = "".join(f"{rank:4}: {line}\n" for line in lines for rank in range(600))
    (found,) = explained(tmp_path / "job.log", text).findings
    assert (found.finding.ranks, found.finding.total) == (tuple(range(600)), 600)


def test_a_flood_is_sampled_and_hides_nothing_else(tmp_path):
    flood = "[1,0]<stderr>:Horovod has been shut down. " + "Details follow. " * 40 + "\n"
    abort = (LOGS / "efa-abort-mpirun-tagged.log").read_text()
    explanation = explained(tmp_path / "job.log", flood * 8000 + abort + flood * 2000)
    assert gist(explanation)[0] == ("efa-fork-abort", [3])
    assert explanation.findings[0].quotes[0].line == 8008
    assert not explanation.counts_are_exact


def test_a_long_line_is_quoted_around_the_match(tmp_path):
    text = "x " * files.CHUNK_SIZE + "sh: fork: Cannot allocate memory " + "y " * 99_000
    ((quote,),) = [found.quotes for found in explained(tmp_path / "job.log", text).findings]
    assert quote.line == 1 and "fork: Cannot allocate" in quote.text and len(quote.text) < 250


@settings(max_examples=40)
@given(st.lists(st.integers(0, 5999), max_size=6), st.integers(700, 90_000))
def test_excerpts_hold_every_match_under_its_own_number(marked, chunk_size):
    lines = [b"%d %s" % (n, b"a needle" if n in marked else b"hay " * 9) for n in range(6000)]
    data = b"\n".join(lines)
    chunks = [data[at : at + chunk_size] for at in range(0, len(data), chunk_size)]
    read = {
        number: line
        for excerpt in Cutter([b"a needle"], []).cut(chunks)
        for number, line in enumerate(excerpt.data.splitlines(), excerpt.first_number - 1)
    }
    assert all(lines[number] == line for number, line in read.items())
    assert {0, *marked, 5999} <= set(read)


def test_the_fast_search_finds_every_phrase():
    phrases = tuple(dict.fromkeys(MESSAGE_PHRASES + CLUE_PHRASES))
    buffer = bytes(files.CHUNK_SIZE) + b"\n".join(phrases[::2])
    assert set(search.present(phrases, buffer)) == {item for item in phrases if item in buffer}


SCRAPS = sorted({line for name in EXPECTED for line in (LOGS / name).read_text().splitlines()})


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(SCRAPS), st.integers(0, 250), st.text(max_size=4))))
def test_any_jumble_gives_printable_text_and_true_line_numbers(tmp_path_factory, scraps):
    text = "start\n" + "".join(f"{line[:end]}{junk}\n" for line, end, junk in scraps)
    explanation = explained(tmp_path_factory.getbasetemp() / "jumble.log", text)
    assert explanation_text.render(explanation).replace("\n", "").count("\x1b") == 0
    for finding in json.loads(explanation_json.render(explanation))["findings"]:
        assert all(1 < quote["line"] <= text.count("\n") for quote in finding["quotes"])
