"""Turns forkguard/catalogue/ into C tables at build time, so that the wording stands once."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Iterable

from forkguard._util.masking.source import HARMLESS_WORDS
from forkguard.catalogue import SHIM_PROBLEMS
from forkguard.catalogue.efa_abort import PRECAUTION_NOTICE
from forkguard.catalogue.terms import CONDITIONS, VALUES, Line

HEADER = """\
/* Generated from forkguard/catalogue/. */
#pragma once

#include <stdint.h>

enum fg_problem {{ FG_NO_PROBLEM, {problems}, FG_PROBLEM_COUNT }};
enum fg_value {{ {values}, FG_VALUE_COUNT }};

{conditions}
#define FG_CONDITION_COUNT {condition_count}

#define FG_PRECAUTION_NOTICE {precaution}

/* In a line's text this byte and a letter stand for a value: 'a' is the first. */
#define FG_BLANK '\\1'

/* The last three are offsets in fg_wording, or 0 for none: the loader would relocate pointers in
 * every process. */
struct fg_line {{
    uint64_t when, unless;
    enum fg_problem problem; /* FG_NO_PROBLEM ends the table */
    uint32_t text;
    uint32_t label; /* none for a headline */
    uint32_t tried; /* only for a "no help" line; a space follows each setting */
}};

extern const char fg_wording[];
extern const struct fg_line fg_lines[];
extern const char *const fg_problem_names[], *const fg_value_names[], *const fg_condition_names[];
extern const char fg_harmless_words[]; /* A space follows each. */
"""

SOURCE = """\
#include "catalogue.h"

const char *const fg_problem_names[] = {{0, {problems}}};
const char *const fg_value_names[] = {{{values}}};
const char *const fg_condition_names[] = {{{conditions}}};
const char fg_harmless_words[] = {harmless_words};

const char fg_wording[] =
{wording};

const struct fg_line fg_lines[] = {{
{lines}
    {{0}},
}};
"""


def identifier(prefix: str, name: str) -> str:
    return prefix + re.sub(r"\W", "_", name).upper()


def strings(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name) for name in names)


def words(names: Iterable[str]) -> str:
    return "".join(f"{name} " for name in names)


def literal(text: str) -> str:
    return json.dumps(text).replace("\\u0000", "\\000").replace("\\u0001", "\\001")


def mask(conditions: str) -> str:
    return " | ".join(identifier("FG_IF_", name) for name in conditions.split()) or "0"


def row(problem: str, line: Line, values: list[str], wording: list[str]) -> str:
    def offset(text: str) -> str:
        if text not in wording[1:]:
            wording.append(text)
        return str(sum(len(earlier.encode()) + 1 for earlier in wording[: wording.index(text, 1)]))

    text = re.sub(
        r"\{(\w+)\}", lambda blank: "\1" + chr(ord("a") + values.index(blank[1])), line.text
    )
    label = "0" if line.label == "headline" else offset(line.label)
    tried = offset(words(line.tried)) if line.label == "no help" else "0"
    fields = [
        mask(line.when),
        mask(line.unless),
        identifier("FG_", problem),
        offset(text),
        label,
        tried,
    ]
    return f"    {{{', '.join(fields)}}},"


def write(directory: Path) -> Path:
    """Write catalogue.h and catalogue.c there, and return the latter."""
    problems, conditions, values = SHIM_PROBLEMS, list(CONDITIONS), list(VALUES)

    (directory / "catalogue.h").write_text(
        HEADER.format(
            problems=", ".join(identifier("FG_", name) for name in problems),
            values=", ".join(identifier("FG_VALUE_", name) for name in values),
            conditions="\n".join(
                f"#define {identifier('FG_IF_', name)} (UINT64_C(1) << {bit})"
                for bit, name in enumerate(conditions)
            ),
            condition_count=len(conditions),
            precaution=json.dumps(PRECAUTION_NOTICE),
        )
    )
    source = directory / "catalogue.c"
    wording = [""]
    rows = [row(name, line, values, wording) for name in problems for line in problems[name].lines]
    source.write_text(
        SOURCE.format(
            problems=strings(problems),
            values=strings(values),
            conditions=strings(conditions),
            harmless_words=literal(words(HARMLESS_WORDS)),
            wording="\n".join(literal(f"{text}\0") for text in wording),
            lines="\n".join(rows),
        )
    )
    return source
