"""Input past a limit in docs/limits.md gets a clear error, within caps on memory and CPU."""

import gzip
import json
import lzma
import os
import struct
import zlib

import pytest
from support import DATA, FORKGUARD, PYTHON

from forkguard.render.formats import FORMATS

RUN = DATA / "samples/records-format-1"
STALL = DATA / "samples/records-format-1-stall"
ABORT = (DATA / "logs/efa-abort-mpirun-tagged.log").read_bytes()
EXTRA = "node7-1-1.jsonl"


@pytest.fixture
def capped(sandbox):
    def run(*words, **options):
        caps = ["prlimit", f"--data={400 << 20}", "--cpu=15"]
        result = sandbox.run(*caps, FORKGUARD, *words, **options)
        assert result.returncode >= 0 and "Traceback" not in result.stderr
        assert len(result.stderr) < 2000
        return result

    return run


def error_line(result, status=2):
    assert result.returncode == status
    (line,) = result.stderr.splitlines()
    return line


def sparse(path, size):
    with open(path, "ab") as file:
        file.truncate(size)


def clean_run(sandbox):
    sandbox.guard("true")


@pytest.mark.parametrize(
    "write, cause",
    [
        (lambda path: path.write_bytes(b"{}\n" * 10**7), "more than 1,000,000 lines"),
        (lambda path: path.write_bytes(b"x\n" * 10**5), "more than 10,000 damaged lines"),
        (lambda path: sparse(path, 1 << 40), "larger than 256 MiB"),
    ],
)
def test_a_record_file_past_a_limit_fails_the_report(sandbox, capped, write, cause):
    clean_run(sandbox)
    write(sandbox.out / EXTRA)
    result = capped("report", sandbox.out)
    (sandbox.out / EXTRA).unlink()
    assert result.returncode == 1 and cause in " ".join(result.stdout.split())


def test_pipes_devices_and_loops_among_records_are_skipped(sandbox, capped):
    clean_run(sandbox)
    os.mkfifo(sandbox.out / f"{os.uname().nodename}-999999999-1.jsonl")
    (sandbox.out / "node7-2-1.jsonl").symlink_to("/dev/zero")
    (sandbox.out / EXTRA).symlink_to(EXTRA)
    assert capped("report", sandbox.out).returncode == 0
    watched = capped("run", "--out", sandbox.out, "--stall-after", 9, "sleep", 0.5)
    assert (watched.returncode, watched.stderr) == (0, "")


def test_a_long_or_deep_line_damages_only_itself(sandbox, capped):
    clean_run(sandbox)
    (sandbox.out / EXTRA).write_bytes(b"[" * 500_000 + b"\n" + b"9" * 500_000 + b"\n")
    sparse(sandbox.out / EXTRA, 100 << 20)
    report = json.loads(capped("report", sandbox.out, "--format", "json").stdout)
    assert report["coverage"]["damaged_lines"] == 3


@pytest.mark.parametrize("format_name", FORMATS)
def test_absurd_numbers_and_times_in_every_format(sandbox, capped, format_name):
    sandbox.out.mkdir()
    absurd = dict.fromkeys(("time_us", "world_size", "line", "waited_ms", "count"), 2**63 - 1)
    for sample in [*RUN.iterdir(), *STALL.iterdir()]:
        lines = [
            json.loads(
                line, object_hook=lambda old: {key: absurd.get(key, old[key]) for key in old}
            )
            for line in sample.read_text().splitlines()
        ]
        lines += [{**line, "rank": 2**62, "pid": 7} for line in lines[1:]]
        (sandbox.out / sample.name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    result = capped("report", sandbox.out, "--all", "-v", "--format", format_name)
    assert (result.returncode, result.stderr) == (1, "")
    assert "efa-fork-abort" in result.stdout and len(result.stdout) < 20 << 20


@pytest.mark.parametrize("size", ["2147483647", "9" * 5000, "²"], ids=["huge", "long", "odd"])
def test_an_absurd_world_size_stops_no_job(sandbox, capped, size):
    job = ["run", "--out", sandbox.out, "--stall-after", 9, PYTHON, "-c", "print('finished')"]
    assert capped(*job, env={"RANK": 0, "WORLD_SIZE": size}).stdout == "finished\n"
    assert capped("report", sandbox.out).returncode == 0


@pytest.mark.parametrize("pack", [gzip.compress, lzma.compress])
@pytest.mark.long
def test_a_decompression_bomb_is_refused_and_its_start_is_explained(sandbox, capped, pack):
    log = sandbox.directory / "job.log.z"
    log.write_bytes(pack(ABORT) + pack(b"a" * (4 << 20)) * 2500)
    result = capped("explain", log)
    assert "more than 500 times its size" in error_line(result)
    assert "efa-fork-abort" in result.stdout


def test_a_device_or_a_link_loop_is_not_a_log(sandbox, capped):
    loop = sandbox.directory / "loop"
    loop.symlink_to(loop)
    lines = capped("explain", "/dev/zero", loop).stderr.splitlines()
    assert "it is binary" in lines[0] and "symbolic links" in lines[1]


def test_a_directory_of_logs_with_a_pipe_a_loop_and_deep_nesting(sandbox, capped):
    logs = sandbox.write("logs/job.log", ABORT.decode()).parent
    os.mkfifo(logs / "pipe.log")
    (logs / "again").symlink_to(logs)
    logs.joinpath(*"d" * 150).mkdir(parents=True)
    result = capped("explain", logs)
    assert "nested more than 100 deep" in error_line(result)
    assert "efa-fork-abort" in result.stdout


@pytest.mark.parametrize("flag, mebibytes", [("--assume", 1), ("--baseline", 16)])
def test_profiles_and_baselines(sandbox, capped, flag, mebibytes):
    os.mkfifo(sandbox.directory / "pipe")
    sparse(sandbox.directory / "large", 1 << 40)
    sandbox.write("deep", "[" * 500_000)
    causes = {"pipe": "no file", "/dev/zero": "no file", "deep": "nested too deeply"}
    for name, cause in {**causes, "large": f"larger than {mebibytes} MiB"}.items():
        assert cause in error_line(capped("run", flag, name, "true"), 125)
    (sandbox.directory / "large").unlink()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("mode = " + "[" * 500_000, "nested too deeply"),
        ("stall-after = 1e999", "a year"),
    ],
    ids=["deep", "endless"],
)
def test_settings(sandbox, capped, text, cause):
    sandbox.write("pyproject.toml", f"[tool.forkguard]\n{text}\n")
    assert cause in error_line(capped("run", "true"), 125)


def _with_a_bomb_for_debug_info(library):
    data = bytearray(library.read_bytes())
    table, count, names = struct.unpack_from("<Q12xHH", data, 40)
    (strings,) = struct.unpack_from("<Q", data, table + names * 64 + 24)
    packer = zlib.compressobj()
    block = [packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH) for _ in range(2)]
    bomb = struct.pack("<I4xQQ", 1, 1 << 32, 1) + block[0] + block[1] * 300
    for at in range(table, table + count * 64, 64):
        if data.startswith(b".debug_info\0", strings + struct.unpack_from("<I", data, at)[0]):
            struct.pack_into("<QQQQ", data, at + 8, 0x800, 0, len(data), len(bomb))
    return data + bomb + b".debug_line"


@pytest.mark.parametrize("kind", ["pipe", "device", "large", "bomb"])
def test_a_source_or_library_that_cannot_be_read_loses_only_its_location(
    sandbox, capped, build, kind
):
    named = sandbox.directory / "named.py"
    if kind == "pipe":
        os.mkfifo(named)
    elif kind == "device":
        named.symlink_to("/dev/zero")
    elif kind == "large":
        sparse(named, 1 << 40)
    else:
        library = build("forker.c", "libforker.so", "-g", "-shared", "-fPIC")
        named.write_bytes(_with_a_bomb_for_debug_info(library))
    sandbox.out.mkdir()
    header, *_, fork = map(json.loads, max(RUN.iterdir()).read_text().splitlines())
    placed = {**fork, "where": {"file": "/elsewhere/named.py", "line": 3, "function": "f"}}
    native = {**fork, "site": 2, "where": None, "python_stack": [], "time_us": 2**62}
    native["native_stack"] = [{"library": str(named), "offset": 4096}]
    lines = "".join(f"{json.dumps(line)}\n" for line in (header, placed, native))
    (sandbox.out / EXTRA).write_text(lines)
    result = capped("report", sandbox.out, "--format", "github")
    named.unlink()
    assert (result.returncode, result.stdout.count("::error title")) == (1, 2)
