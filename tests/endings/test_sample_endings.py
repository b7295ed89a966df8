"""The logs of data/logs/endings, as they are and as they might have been saved.

The answers are model-labelled. docs/problems/endings.md says which kinds have real logs.
"""

import json
import random
import re

import pytest
from support import DATA, FORKGUARD, validate

from forkguard.diagnosis.endings.kinds import RULES
from forkguard.diagnosis.logs.explanation import explain

LOGS = DATA / "logs/endings"
EXPECTED = json.loads((LOGS / "expected.json").read_text())
each_log = pytest.mark.parametrize("name", sorted(EXPECTED))

LABEL = re.compile(r"(?:\[rank(\d+)\]:|\[(?:1,)?(\d+)\](?:<std\w+>:| )|(\d+): ?|\[pod/\S+-(\d+)/)")
LAUNCHER = re.compile(
    r"Sending process|failed \(exit|^(\d+: )?(srun|slurmstepd)|^-{20}|^={20}|Killing subprocess"
    r"|^Process \d+ exit|CANCELLED AT"
)
PREFIXES = [
    "2026-03-01T10:00:00.123456789Z stderr F ",
    "[pod/trainer-abc12/main] ",
    "Mar  1 10:00:00 node7 job[41]: ",
    "trainer-1  | ",
    "\x1b[36m(TrainTask pid=77)\x1b[0m ",
]


def verdict(path):
    ending = explain([str(path)]).ending
    return (ending.kind, list(ending.ranks)) if ending else (None, [])


def shuffled(lines, rng):
    """Interleave the ranks anew. Each keeps its own order, and the launcher has the last word."""
    end = next((n for n, line in enumerate(lines) if LAUNCHER.search(line)), len(lines))
    streams = {}
    for line in lines[:end]:
        label = LABEL.match(line)
        streams.setdefault(label and label[label.lastindex], []).append(line)
    turns = [rank for rank, own in streams.items() for _ in own]
    rng.shuffle(turns)
    return [streams[rank].pop(0) for rank in turns] + lines[end:]


@each_log
def test_sample(name):
    assert verdict(LOGS / name) == (EXPECTED[name]["kind"], EXPECTED[name]["ranks"])


@each_log
@pytest.mark.parametrize("prefix", PREFIXES, ids=range(len(PREFIXES)))
def test_a_collectors_prefix_changes_nothing(tmp_path, name, prefix):
    lines = (LOGS / name).read_text().split("\n")
    (tmp_path / name).write_text("\r\n".join(prefix + line for line in lines[:-1]))
    assert verdict(tmp_path / name) == verdict(LOGS / name)


@each_log
def test_shuffling_and_cutting_blame_no_further_rank(tmp_path, name):
    rng, lines = random.Random(name), (LOGS / name).read_text().splitlines(keepends=True)
    for trial in range(30):
        prefix = rng.choice(["", *PREFIXES])
        text = "".join(prefix + line for line in shuffled(lines, rng))
        # Slurm's own lines alone do not show that its tasks were torchrun's.
        heads = text.splitlines(keepends=True)[:-6]
        start = len("".join(heads[: rng.randrange(len(heads) + 1)])) if trial % 3 == 0 else 0
        end = rng.randrange(len(text)) if trial % 3 == 1 else len(text)
        (tmp_path / name).write_text(f"starting\n{text[start:end]}")
        kind, ranks = verdict(tmp_path / name)
        assert set(ranks) <= set(EXPECTED[name]["ranks"]), (kind, text[start:end])
        assert EXPECTED[name]["kind"] or not kind


def test_every_kind_is_worded_and_has_a_sample():
    with_samples = {case["kind"] for case in EXPECTED.values()}
    assert {rule.kind for rule in RULES} - with_samples == {"cancelled", "mpi-peer-lost"}
    for name in EXPECTED:
        ending = explain([str(LOGS / name)]).ending
        assert not ending or (
            ending.summary != ending.kind and ending.advice.fixes and ending.quotes
        )


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("slurm-time-limit-after-exception.log", 0),
        ("slurm-time-limit-while-training.log", 0),
        ("mpich-exit-code-9-but-segv.log", 0),
        ("nccl-timeout-silent-rank-torchrun.log", 1),
        ("cuda-fork-vllm-workers.log", 1),
    ],
)
@pytest.mark.parametrize("form", ["text", "json", "html", "markdown", "junit", "sarif", "github"])
def test_a_failure_is_told_in_every_format(sandbox, name, status, form):
    result = sandbox.run(FORKGUARD, "explain", "--format", form, LOGS / name)
    assert (result.returncode, result.stderr) == (status, "")
    assert not re.search("nothing recognised|no findings", result.stdout, re.I)
    assert explain([str(LOGS / name)]).ending.summary.split(",")[0] in result.stdout
    if form == "json":
        validate(json.loads(result.stdout), "explain")
