"""Each target writes damaged input into a directory, reads it as a user would, and judges."""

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

from forkguard.cli import explain, report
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


def _no_constant(name):
    raise AssertionError(f"{name} is no JSON")


def check_output(text, format_name):
    assert not re.search("[\0\x1b]", text), "a control character got through"
    if text and format_name in ("json", "sarif"):
        json.loads(text, parse_constant=_no_constant)
    elif text and format_name == "junit":
        ElementTree.fromstring(text.encode())
    elif format_name == "html":
        assert "<script>" not in text


def rendered(module, *words, formats=FORMATS):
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
    return [*(path.read_bytes() for path in sorted(DATA.glob("logs/*.log"))), *own]


def _run_sample(chance):
    runs = sorted(SAMPLES.glob("records-*"))
    paths = [
        path for run in chance.choice([runs, *zip(runs)]) for path in sorted(run.glob("*.jsonl"))
    ]
    return {path.name: list(map(json.loads, path.read_text().splitlines())) for path in paths}


def _rarer_records(chance, files):
    """The samples lack these kinds."""
    lines = chance.choice(list(files.values()))
    own = {
        key: lines[0].get(key) for key in ("time_us", "host", "pid", "rank", "world_size", "run")
    }
    forks = [line for file in files.values() for line in file if line["type"] == "fork"]
    fork = json.loads(json.dumps(chance.choice(forks or [{}])))
    rarer = [
        {**fork, "type": "restart", "problem": "exec-after-mpi-init"},
        {**fork, "type": "mishap", "problem": "child-segfault", "fork": dict(fork)},
        {"type": "count", "site": 1, "count": 5, "exact": False},
        {"type": "assume", "profile": "efa", "hazard_from": "MPI_Init at a.py:3"},
        {"type": "death", "signal": 11, "forked_at": "a.py:3"},
        {"type": "exit", "status": 1, "left": []},
        {"type": "stall", "stall": 1, "event": "ended", "missing": [1], "waited_ms": 9},
        {"type": "setting", "name": "A", "value": "1"},
        {"type": "unguarded", "format": 1, "program": "a", "reason": "is setuid"},
    ]
    lines += [{**own, **record} for record in chance.sample(rarer, chance.randint(0, 3))]


def records(chance, directory):
    files = _run_sample(chance)
    _rarer_records(chance, files)
    change_json(chance, list(files.values()), everywhere=True)
    for _ in range(chance.choice([1, 5, 20])):
        lines = chance.choice(list(files.values()))
        change_json(chance, chance.choice([lines, [chance.choice(lines or [{}])]]), RECORD_KEYS)
    for name, lines in files.items():
        data = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        (directory / name).write_bytes(
            change_bytes(chance, data) if chance.random() < 0.05 else data
        )
    accepting = ["--write-baseline", "known.json"], ["--allow", "pkg:main"]
    rendered(
        report,
        directory,
        *chance.choice([[], ["-v"], ["--all", "-v"], *accepting]),
        formats=chance.sample(FORMATS, 3),
    )


def as_printed(record):
    """As a watchdog prints a record. Its checksum would hide any later damage from the reader."""
    data = json.dumps(record).encode()
    pieces = re.findall(".{1,800}", base64.b64encode(data).decode())
    return "".join(
        f"forkguard[0]:   data     {zlib.crc32(data):016x}:{number}/{len(pieces)}:{piece};\n"
        for number, piece in enumerate(pieces, 1)
    ).encode()


def _printed_stall(chance):
    paths = sorted(SAMPLES.glob("records-*-stall/*"))
    lines = [json.loads(line) for path in paths for line in path.read_text().splitlines()]
    lines = [line for line in lines if line["type"] in ("stall", "dump", "child", "exit")]
    change_json(chance, lines, everywhere=True)
    for _ in range(chance.choice([1, 5])):
        change_json(chance, chance.choice([lines, [chance.choice(lines or [{}])]]), RECORD_KEYS)
    return (
        b"forkguard[0]: has waited 1 s for other ranks in MPI_Barrier (stall; rank 0, a, pid 7)\n"
        b"forkguard[0]:   at       job.py:4 in <module>    world.Barrier()\n"
        b"forkguard[1]: rank 0 waits for others: this rank is idle (stall; rank 1, a, pid 8)\n"
    ) + b"".join(map(as_printed, lines))


def logs(chance, directory):
    data = _printed_stall(chance) if chance.random() < 0.4 else chance.choice(_logs())
    for _ in range(chance.choice([1, 8, 30])):
        data = change_text(chance, data, _logs())
    if chance.random() < 0.1:
        widen = lambda data: data.decode(errors="replace").encode("utf-16")  # noqa: E731
        data = chance.choice([gzip.compress, bz2.compress, lzma.compress, widen])(data)
        data = change_bytes(chance, data)
    log = directory / chance.choice(["job.log", "rank.1.log", "rank.9999999.log"])
    log.write_bytes(data)
    rendered(explain, log, *chance.choice([[], ["-v"]]), formats=chance.sample(FORMATS, 2))


def _document(chance, sample, directory):
    document = json.loads((SAMPLES / sample).read_text())
    for _ in range(chance.randint(1, 2)):
        change_json(chance, document)
    data = json.dumps(document).encode()
    (directory / sample).write_bytes(change_bytes(chance, data) if chance.random() < 0.1 else data)
    return str(directory / sample)


def documents(chance, directory):
    with contextlib.suppress(ForkguardError):
        profile = profiles.load(_document(chance, "profile-format-1.json", directory))
        assert re.fullmatch(r"[\w :.+-]{1,200}", profiles.for_the_shim(profile), re.A)
    known = _document(chance, "baseline-format-1.json", directory)
    rendered(
        report, SAMPLES / "records-format-1", "--baseline", known, formats=chance.sample(FORMATS, 1)
    )
    (directory / "pyproject.toml").write_bytes(change_text(chance, SETTINGS, [SETTINGS]))
    with contextlib.suppress(ForkguardError):
        settings.resolve({}, as_flags=True)


def elf(chance, directory):
    path = directory / f"libfabric-{chance.getrandbits(64):x}.so.1"  # Lines are cached by name.
    data = change_elf(chance, _library(), stays_loadable=False)
    if chance.random() < 0.1:
        data = change_text(chance, b"#!/bin/sh -e\n", [b"#!" + bytes(path)])
    path.write_bytes(data)
    path.chmod(0o700)
    with contextlib.suppress(ForkguardError):
        command.guarding_obstacle(command.find([str(path)]).path)
    list(libraries._copies([str(path)], "preload"))
    frame = NativeFrame(str(path), None, chance.randrange(0x1100, 0x1600))
    found = native_lines.locate([frame], time.time() + 1)
    assert found is None or (isinstance(found.file, str) and 0 <= found.line < 2**63)


def shim(chance, directory):
    for number in range(25):
        loadable = change_elf(chance, _library(), stays_loadable=True)
        (directory / f"lib{number}.so").write_bytes(loadable)
        program = directory / f"program{number}"
        program.write_bytes(change_elf(chance, _library(), stays_loadable=False))
        program.chmod(0o700)
    sandbox = Sandbox(directory)
    with contextlib.closing(sandbox), contextlib.redirect_stdout(io.StringIO()):
        result = sandbox.guard(PYTHON, "-c", LOADS_AND_EXECS, timeout=60)
    assert (result.returncode, result.stdout) == (0, "finished\n"), result.stderr
    lines = [line for path in sandbox.out.iterdir() for line in path.read_bytes().splitlines()]
    forks = [record for record in map(json.loads, lines) if record["type"] == "fork"]
    assert len(forks) == 25
    validate(chance.choice(forks), "record")
    rendered(report, sandbox.out, "-v")


# Each with its share of the time.
TARGETS = {
    "records": (records, 4),
    "logs": (logs, 3),
    "documents": (documents, 1),
    "elf": (elf, 1),
    "shim": (shim, 1),
}
