"""Damages a sample while keeping enough of its structure to get past the first checks."""

import json
import re
import struct

NUMBERS = [
    0,
    1,
    2,
    3,
    9,
    11,
    64,
    255,
    4097,
    -1,
    2**20 + 1,
    2**31 - 1,
    2**32,
    2**53,
    2**63 - 1,
    2**64,
]
TEXTS = [
    *("", " ", "\0", "\n", "\r\n::error::x", "\x1b[2J", "\ud800", "\udc80", "\uffff", "²", "٣"),
    *("<script>", "]]>", "```", "{x}", "%s", "*", "[", "\\", "##[error]", "x" * 5000, "9" * 5000),
    *(
        "/",
        ".",
        "..",
        "../../x",
        "/dev/zero",
        "/a" * 500,
        "a/" * 2000,
        "/a" * 100_000,
        "/a\0b.py",
        "/\ud800.py",
    ),
    *("_Z", "_Z1fIS_S_E", "0: [a]\n9999999: [b]"),
]
WORDS = """\
process unguarded fork mishap restart watch dump child stall exit assume observer unlisted
count setting fabric death began cleared failed ended safe unknown unsafe will-abort child-may-crash
logged allowed refused aborted spawned skipped served collective message start shutdown idle
spinning sleeping computing calling lock read other Z T D assumed readmits-all torch child-segfault
fork-enomem exec-after-mpi-init mpi-peer-lost efa-fork-abort""".split()  # noqa: SIM905


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def _locations(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in list(keys)[:12] if isinstance(value, list) else keys:
        yield value, key
        if isinstance(value[key], (dict, list)) and key != "deep":
            yield from _locations(value[key])


def _replacement(rng, old):
    if rng.random() < 0.15 or old is None:
        odd = [None, True, 1.5, float("inf"), [], {}, [[]], [None], [{}], {"deep": nested(300)}]
        return rng.choice(rng.choice([odd, odd, NUMBERS, TEXTS, WORDS]))
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return rng.choice(NUMBERS)
    if isinstance(old, str):
        return rng.choice([*rng.choices(TEXTS, k=2), rng.choice(WORDS), old + "\0"])
    if isinstance(old, list):
        return rng.choice([[], old[:1], old[::-1], old[:50] * 3, [*old, rng.choice(WORDS)]])
    return rng.choice([None, {}])


def change_json(rng, document, keys=(), *, everywhere=False):
    """Change one value in place. A key is chosen first, so that long stacks do not dominate."""
    by_key = {}
    for parent, key in _locations(document):
        by_key.setdefault(key, []).append((parent, key))
    if not by_key:
        return
    locations = rng.choice(list(by_key.values()))
    parent, key = rng.choice(locations)
    roll = 0.3 if everywhere else rng.random()
    if roll < 0.1:
        del parent[key]
    elif roll < 0.2 and keys and isinstance(parent, dict):
        parent[rng.choice(keys)] = _replacement(rng, None)
    else:
        new = json.dumps(_replacement(rng, parent[key]))  # It may contain its parent.
        for parent, key in locations if roll < 0.5 else [(parent, key)]:  # noqa: B020
            parent[key] = json.loads(new)


def change_bytes(rng, data):
    at = rng.randrange(len(data) + 1)
    return rng.choice(
        [data[:at], data[at:], data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :]]
    )


def change_text(rng, data, others):
    lines = data.split(b"\n")
    at = rng.randrange(len(lines))
    roll = rng.randrange(9)
    if roll == 0:
        del lines[at : at + rng.randint(1, 4)]
    elif roll == 1:
        foreign = rng.choice(others).split(b"\n")
        lines[at:at] = foreign[rng.randrange(len(foreign)) :][: rng.randint(1, 30)]
    elif roll == 2:
        lines[at] = change_bytes(rng, lines[at])
    elif roll > 6:  # Repetition exposes a regex that takes quadratic time.
        start = rng.randrange(len(lines[at]) + 1)
        part = rng.choice([lines[at][start:][: rng.randint(1, 12)], b"0-999999,", b" "])
        lines[at] = lines[at][:start] + part * rng.choice([40, 400, 4000]) + lines[at][start:]
    else:
        tokens = re.findall(rb"\d+" if roll < 5 else rb"[\w./-]+|\W", lines[at]) or [b"0"]
        choices = [*NUMBERS, "9" * 400, "9" * 5000, "²", "1.2.3"] if roll < 5 else TEXTS
        new = str(rng.choice(choices)).encode(errors="surrogatepass")
        lines[at] = lines[at].replace(rng.choice(tokens), new, rng.choice([1, 9]))
    return b"\n".join(lines)


def change_elf(rng, data, *, stays_loadable):
    """The loader reads neither the section table nor the sections that it does not map."""
    table, count = struct.unpack_from("<Q12xH", data, 40)
    regions = [(40, 8), (58, 6), *[(table, count * 64)] * 6]
    for at in range(table, table + count * 64, 64):
        flags, start, size = struct.unpack_from("<Q8xQQ", data, at + 8)
        if size and not flags & 2:
            regions += [(start, size), (start, min(size, 48)), (at, 64)]
    if not stays_loadable:
        regions += [(4, 60), (64, 56 * 4)] * 12
    changed = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start, size = rng.choice(regions)
        width = rng.choice([width for width in (1, 2, 4, 8) if width <= size])
        at = start + rng.randrange(size // width) * width
        number = rng.choice([*NUMBERS, rng.randrange(len(data))]) % 256**width
        changed[at : at + width] = number.to_bytes(width, "little")
    return bytes(changed if stays_loadable or rng.random() < 0.8 else change_bytes(rng, changed))
