"""Turns forkguard/catalogue/ into C tables at build time, so that C and Python share it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Iterable

from forkguard._util.masking.source import HARMLESS_WORDS
from forkguard.catalogue import SHIM_LINES
from forkguard.catalogue.efa_abort import EFA_FORK_SAFE_NOTICE
from forkguard.catalogue.exception_phrases import EXCEPTION_PHRASES
from forkguard.catalogue.frameworks import FRAMEWORKS
from forkguard.catalogue.runtimes import RUNTIMES
from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import CONDITIONS, VALUES, Line


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    return [prefix + re.sub(r"\W", "_", name).upper() for name in names]


def literal(text: str) -> str:
    return json.dumps(text).replace("\\u0000", "\\000").replace("\\u0001", "\\001")


def words(names: Iterable[str]) -> str:
    return "".join(f"{name} " for name in names)


def mask(conditions: str) -> str:
    return " | ".join(identifiers("FG_IF_", conditions.split())) or "0"


def offset(text: str, wording: bytearray) -> int:
    """Add the text to the wording, unless it is there. Offset 0 is the empty text."""
    entry = f"\0{text}\0".encode()
    if text and entry not in wording:
        wording.extend(entry[1:])
    return wording.index(entry) + 1 if text else 0


def initialiser(*fields: object) -> str:
    return f"    {{{', '.join(map(str, fields))}}},\n"


def line_row(problem: str, line: Line, wording: bytearray) -> str:
    placeholders = {name: f"\1{chr(ord('a') + n)}" for n, name in enumerate(VALUES)}
    label = "" if line.label == "headline" else line.label
    tried = words(line.tried) or " " if line.label == "no help" else ""
    texts = (line.text.format(**placeholders), label, tried, line.runtime)
    offsets = (offset(text, wording) for text in texts)
    return initialiser(mask(line.when), mask(line.unless), problem, *offsets)


def runtime_row(runtime: Runtime, wording: bytearray) -> str:
    lists = map(words, (runtime.libraries, runtime.starts_in, runtime.waits_in))
    texts = (runtime.name, runtime.symbol, runtime.thread_name, runtime.child_variable, *lists)
    flags = map(int, (runtime.survives, runtime.survives_import, runtime.polls))
    return initialiser(*(offset(text, wording) for text in texts), *flags)


def write(directory: Path) -> None:
    problems = dict(zip(identifiers("FG_", SHIM_LINES), SHIM_LINES.values()))
    conditions = "".join(
        f"#define {name} (UINT64_C(1) << {bit})\n"
        for bit, name in enumerate(identifiers("FG_IF_", CONDITIONS))
    )
    (directory / "catalogue.h").write_text(f"""\
/* Generated from forkguard/catalogue/. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum fg_problem {{ FG_NO_PROBLEM, {", ".join(problems)} }};
enum fg_value {{ {", ".join(identifiers("FG_VALUE_", VALUES))}, FG_VALUE_COUNT }};
{conditions}
#define FG_CONDITION_COUNT {len(CONDITIONS)}
#define FG_EFA_FORK_SAFE_NOTICE {literal(EFA_FORK_SAFE_NOTICE)}

/* Starts a placeholder in a line's text. The next byte is the fg_value plus 'a'. */
#define FG_PLACEHOLDER '\\1'

/* These tables hold no pointers, which the loader would have to relocate in every process.
 * Each uint32_t is an offset in fg_wording, or 0 for none. */
struct fg_line {{
    uint64_t when, unless;
    enum fg_problem problem; /* FG_NO_PROBLEM ends the table */
    uint32_t text;
    uint32_t label; /* none for a headline */
    uint32_t tried; /* only for a "no help" line; a space follows each setting */
    uint32_t runtime;
}};

/* See forkguard/catalogue/runtimes/model.py. A row without a name ends the table. */
struct fg_runtime {{
    uint32_t name, symbol, thread_name, child_variable;
    uint32_t libraries, starts_in, waits_in; /* A space follows each part. */
    bool survives, survives_import, polls;
}};

extern const char fg_wording[];
extern const struct fg_line fg_lines[];
extern const struct fg_runtime fg_runtimes[];
typedef char fg_catalogue_name[{max(map(len, [*SHIM_LINES, *VALUES, *CONDITIONS])) + 1}];
extern const fg_catalogue_name fg_problem_names[], fg_value_names[], fg_condition_names[];
extern const char fg_harmless_words[], fg_frameworks[]; /* A space follows each word. */
extern const char fg_exception_phrases[]; /* A NUL follows each. An empty one ends the list. */
""")
    wording = bytearray(1)
    rows = "".join(line_row(name, line, wording) for name in problems for line in problems[name])
    runtimes = "".join(runtime_row(runtime, wording) for runtime in RUNTIMES)
    (directory / "catalogue.c").write_text(f"""\
#include "catalogue.h"

const fg_catalogue_name fg_problem_names[] = {{"", {", ".join(map(literal, SHIM_LINES))}}};
const fg_catalogue_name fg_value_names[] = {{{", ".join(map(literal, VALUES))}}};
const fg_catalogue_name fg_condition_names[] = {{{", ".join(map(literal, CONDITIONS))}}};
const char fg_harmless_words[] = {literal(words(HARMLESS_WORDS))};
const char fg_frameworks[] = {literal(words(FRAMEWORKS))};
const char fg_exception_phrases[] = {literal(chr(0).join([*EXCEPTION_PHRASES, ""]))};
const char fg_wording[] = {literal(wording.decode())};
const struct fg_line fg_lines[] = {{
{rows}    {{0}},
}};
const struct fg_runtime fg_runtimes[] = {{
{runtimes}    {{0}},
}};
""")
