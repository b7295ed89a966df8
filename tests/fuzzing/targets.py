"""Each target writes damaged input into a folder, reads it as a user would, and checks it."""

import base64
import bz2
import contextlib
import functools
import gzip
import io
import json
import lzma
import re
import subprocess
import tempfile
import time
import zlib
from pathlib import Path
from xml.etree import ElementTree

from support import DATA, FORKGUARD, PACKAGE, PYTHON, Sandbox, validate

from forkguard.cli import explain, report, runs
from forkguard.config import profiles, settings
from forkguard.diagnosis.host import libraries
from forkguard.errors import ForkguardError
from forkguard.launch import command
from forkguard.records import native_lines
from forkguard.records.sites import NativeFrame
from forkguard.render import formats
from fuzzing.mutations import change_bytes, change_elf, change_json, change_text

FORMATS = tuple(formats.FORMATS)
SAMPLES = DATA / "samples"
RECORD_KEYS = sorted(
    set(re.findall(r'"(\w+)": *\{', (PACKAGE / "schemas/record.schema.json").read_text()))
)
SETTINGS = b"""[tool.forkguard]
mode = "raise"
out = "records"
stall-after = 30
kill-on-stall = true
assume = "efa"
baseline = "known.json"
allow = ["pkg.data", "pkg.io:save"]
"""

LOADS_AND_EXECS = """\
import ctypes, glob, os
for path in sorted(glob.glob("lib*.so")):
    assert ctypes.CDLL(f"./{path}").by_fork() == 0
for path in sorted(glob.glob("program*")):
    with open(path, "ab"):  # The shim reads it, but the kernel runs no file that is being written.
        try:
            os.execv(f"./{path}", [path])
        except OSError:
            pass
print("finished")
"""


def _reject_constant(name):
    raise AssertionError(f"{name} is not valid JSON")


def check_output(text, format_name):
    assert not re.search("[\0\x1b]", text), "a control character got through"
    if text and format_name in ("json", "sarif"):
        json.loads(text, parse_constant=_reject_constant)
    elif text and format_name == "junit":
        ElementTree.fromstring(text.encode())
    elif format_name == "html":
        assert "<script>" not in text


def check_rendering(module, *words, formats=FORMATS):
    for format_name in formats:
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
            try:
                assert module.main([*map(str, words), "--format", format_name]) in (0, 1, 2)
            except ForkguardError:
                return
        check_output(output.getvalue(), format_name)


@functools.lru_cache(maxsize=None)
def _library():
    with tempfile.TemporaryDirectory() as directory:
        source, built = DATA / "native/forker.c", Path(directory, "libforker.so")
        subprocess.run(["cc", "-g", "-shared", "-fPIC", source, "-o", built], check=True)
        return built.read_bytes()


@functools.lru_cache(maxsize=None)
def _logs():
    """The samples, and forkguard's own reports."""
    with tempfile.TemporaryDirectory() as directory:
        own = [
            subprocess.run([FORKGUARD, "report", run], capture_output=True, cwd=directory).stdout
            for run in sorted(SAMPLES.glob("records-*"))
        ]
    return [*(path.read_bytes() for path in sorted(DATA.glob("logs/**/*.log"))), *own]


def _run_sample(rng):
    runs = sorted(SAMPLES.glob("records-*"))
    paths = [path for run in rng.choice([runs, *zip(runs)]) for path in sorted(run.glob("*.jsonl"))]
    return {path.name: list(map(json.loads, path.read_text().splitlines())) for path in paths}


def _rarer_records(rng, files):
    """The samples lack these kinds."""
    lines = rng.choice(list(files.values()))
    own = {
        key: lines[0].get(key) for key in ("time_us", "host", "pid", "rank", "world_size", "run")
    }
    forks = [line for file in files.values() for line in file if line["type"] == "fork"]
    fork = json.loads(json.dumps(rng.choice(forks or [{}])))
    rarer = [
        {**fork, "type": "restart", "problem": "exec-after-mpi-init"},
        {**fork, "type": "mishap", "problem": "child-segfault", "fork": dict(fork)},
        {"type": "count", "site": 1, "count": 5, "exact": False},
        {"type": "assume", "profile": "efa", "hazard_from": "MPI_Init at a.py:3"},
        {"type": "death", "signal": 11, "forked_at": "a.py:3"},
        {"type": "exit", "status": 1, "left": []},
        {"type": "stall", "stall": 1, "event": "ended", "missing": [1], "waited_ms": 9},
        {"type": "rank", "rank": 1, "world_size": 2, "is_rank": True},
        {"type": "setting", "name": "A", "value": "1"},
        {"type": "unguarded", "format": 1, "program": "a", "reason": "is setuid"},
    ]
    lines += [{**own, **record} for record in rng.sample(rarer, rng.randint(0, 3))]


def records(rng, directory):
    files = _run_sample(rng)
    _rarer_records(rng, files)
    change_json(rng, list(files.values()), everywhere=True)
    for _ in range(rng.choice([1, 5, 20])):
        lines = rng.choice(list(files.values()))
        change_json(rng, rng.choice([lines, [rng.choice(lines or [{}])]]), RECORD_KEYS)
    for name, lines in files.items():
        data = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        (directory / name).write_bytes(change_bytes(rng, data) if rng.random() < 0.05 else data)
    accepting = ["--write-baseline", "known.json"], ["--allow", "pkg:main"]
    check_rendering(
        report,
        directory,
        *rng.choice([[], ["-v"], ["--all", "-v"], *accepting]),
        formats=rng.sample(FORMATS, 3),
    )


def as_printed(record):
    """Encode a record as data lines. Damage it first, since the checksum rejects later changes."""
    data = json.dumps(record).encode()
    checksum = zlib.crc32(data)
    parts = re.findall(".{1,800}", base64.b64encode(data).decode())
    return "".join(
        f"forkguard[0]:   data     {checksum:016x}:{number}/{len(parts)}:{part};\n"
        for number, part in enumerate(parts, 1)
    ).encode()


def _printed_stall(rng):
    paths = sorted(SAMPLES.glob("records-*-stall/*"))
    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    lines = [line for line in lines if line["type"] in ("stall", "dump", "child", "exit")]
    change_json(rng, lines, everywhere=True)
    for _ in range(rng.choice([1, 5])):
        change_json(rng, rng.choice([lines, [rng.choice(lines or [{}])]]), RECORD_KEYS)
    return (
        b"forkguard[0]: waits in MPI_Barrier (stall; rank 0, a, pid 7), waiting\n"
        b"forkguard[0]:   at       job.py:4 in <module>    world.Barrier()\n"
        b"forkguard[1]: is idle (stall; rank 1, a, pid 8), missing\n"
    ) + b"".join(map(as_printed, lines))


def logs(rng, directory):
    data = _printed_stall(rng) if rng.random() < 0.4 else rng.choice(_logs())
    for _ in range(rng.choice([1, 8, 30])):
        data = change_text(rng, data, _logs())
    if rng.random() < 0.1:
        as_utf16 = lambda data: data.decode(errors="replace").encode("utf-16")  # noqa: E731
        data = rng.choice([gzip.compress, bz2.compress, lzma.compress, as_utf16])(data)
        data = change_bytes(rng, data)
    log = directory / rng.choice(["job.log", "rank.1.log", "rank.9999999.log"])
    log.write_bytes(data)
    check_rendering(explain, log, *rng.choice([[], ["-v"]]), formats=rng.sample(FORMATS, 2))


def _document(rng, sample, directory):
    document = json.loads((SAMPLES / sample).read_text())
    for _ in range(rng.randint(1, 2)):
        change_json(rng, document)
    data = json.dumps(document).encode()
    (directory / sample).write_bytes(change_bytes(rng, data) if rng.random() < 0.1 else data)
    return str(directory / sample)


def documents(rng, directory):
    with contextlib.suppress(ForkguardError):
        profile = profiles.load(_document(rng, "profile-format-1.json", directory))
        assert re.fullmatch(r"[\w :.+-]{1,300}", profiles.for_the_shim(profile), re.A)
    known = _document(rng, "baseline-format-1.json", directory)
    check_rendering(
        report, SAMPLES / "records-format-1", "--baseline", known, formats=rng.sample(FORMATS, 1)
    )
    (directory / "pyproject.toml").write_bytes(change_text(rng, SETTINGS, [SETTINGS]))
    with contextlib.suppress(ForkguardError):
        settings.resolve({}, as_flags=True)


def elf(rng, directory):
    path = directory / f"libfabric-{rng.getrandbits(64):x}.so.1"  # Lines are cached by name.
    data = change_elf(rng, _library(), stays_loadable=False)
    if rng.random() < 0.1:
        data = change_text(rng, b"#!/bin/sh -e\n", [b"#!" + bytes(path)])
    path.write_bytes(data)
    path.chmod(0o700)
    with contextlib.suppress(ForkguardError):
        command.unguardable_reason(command.find([str(path)]).path)
    list(libraries._copies([str(path)], "preload"))
    frame = NativeFrame(str(path), None, rng.randrange(0x1100, 0x1600))
    found = native_lines.locate([frame], time.time() + 1)
    assert found is None or (isinstance(found.file, str) and 0 <= found.line < 2**63)


def summaries(rng, directory):
    files = _run_sample(rng)
    _rarer_records(rng, files)
    if rng.random() < 0.5:
        change_json(rng, list(files.values()), everywhere=True)
    for name, lines in files.items():
        (directory / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    (directory / f".job-{rng.choice(['1', '1.2', '', '+', '%j'])}+{rng.choice(['', 'a'])}").touch()
    check_rendering(runs, directory, formats=["text", "json"])
    for path in directory.glob(".summary-*"):
        document = json.loads(path.read_bytes())
        change_json(rng, [document["runs"]], everywhere=True)
        data = json.dumps(document).encode()
        path.write_bytes(change_bytes(rng, data) if rng.random() < 0.2 else data)
    check_rendering(runs, directory, formats=["text", "json"])
    check_rendering(report, directory, "--job", "1", formats=["text"])


def shim(rng, directory):
    for number in range(25):
        loadable = change_elf(rng, _library(), stays_loadable=True)
        (directory / f"lib{number}.so").write_bytes(loadable)
        program = directory / f"program{number}"
        program.write_bytes(change_elf(rng, _library(), stays_loadable=False))
        program.chmod(0o700)
    sandbox = Sandbox(directory)
    with contextlib.closing(sandbox), contextlib.redirect_stdout(io.StringIO()):
        result = sandbox.guard(PYTHON, "-c", LOADS_AND_EXECS, timeout=60)
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr
    lines = [
        line for path in sandbox.out.glob("*.jsonl") for line in path.read_bytes().splitlines()
    ]
    forks = [record for record in map(json.loads, lines) if record["type"] == "fork"]
    assert len(forks) == 25
    validate(rng.choice(forks), "record")
    check_rendering(report, sandbox.out, "-v")


# Each with its share of the time.
TARGETS = {
    "records": (records, 4),
    "summaries": (summaries, 1),
    "logs": (logs, 3),
    "documents": (documents, 1),
    "elf": (elf, 1),
    "shim": (shim, 1),
}
