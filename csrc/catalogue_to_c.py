"""Turns forkguard/catalogue/ into C tables at build time, so that C and Python share it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Iterable

from forkguard._util.masking.source import HARMLESS_WORDS
from forkguard.catalogue import SHIM_PROBLEMS
from forkguard.catalogue.efa_abort import EFA_FORK_SAFE_NOTICE
from forkguard.catalogue.frameworks import FRAMEWORKS
from forkguard.catalogue.terms import CONDITIONS, VALUES, Line

HEADER = """\
/* Generated from forkguard/catalogue/. */
#pragma once

#include <stdint.h>

enum fg_problem {{ FG_NO_PROBLEM, {problems}, FG_PROBLEM_COUNT }};
enum fg_value {{ {values}, FG_VALUE_COUNT }};

{conditions}
#define FG_CONDITION_COUNT {condition_count}

#define FG_EFA_FORK_SAFE_NOTICE {notice}

/* Starts a placeholder in a line's text. The next byte is the fg_value plus 'a'. */
#define FG_PLACEHOLDER '\\1'

/* These tables hold no pointers, which the loader would have to relocate in every process.
 * text, label and tried are offsets in fg_wording, or 0 for none. */
struct fg_line {{
    uint64_t when, unless;
    enum fg_problem problem; /* FG_NO_PROBLEM ends the table */
    uint32_t text;
    uint32_t label; /* none for a headline */
    uint32_t tried; /* only for a "no help" line; a space follows each setting */
}};

extern const char fg_wording[];
extern const struct fg_line fg_lines[];
typedef char fg_catalogue_name[{name_size}];
extern const fg_catalogue_name fg_problem_names[], fg_value_names[], fg_condition_names[];
extern const char fg_harmless_words[], fg_frameworks[]; /* A space follows each word. */
"""

SOURCE = """\
#include "catalogue.h"

const fg_catalogue_name fg_problem_names[] = {{"", {problems}}};
const fg_catalogue_name fg_value_names[] = {{{values}}};
const fg_catalogue_name fg_condition_names[] = {{{conditions}}};
const char fg_harmless_words[] = {harmless_words};
const char fg_frameworks[] = {frameworks};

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


def row(problem: str, line: Line, wording: bytearray) -> str:
    def offset(text: str) -> str:
        entry = f"\0{text}\0".encode()
        if entry not in wording:
            wording.extend(entry[1:])
        return str(wording.index(entry) + 1)

    text = line.text.format(**{name: f"\1{chr(ord('a') + n)}" for n, name in enumerate(VALUES)})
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


def write(directory: Path) -> None:
    problems, conditions, values = SHIM_PROBLEMS, CONDITIONS, VALUES
    (directory / "catalogue.h").write_text(
        HEADER.format(
            problems=", ".join(identifier("FG_", name) for name in problems),
            values=", ".join(identifier("FG_VALUE_", name) for name in values),
            conditions="\n".join(
                f"#define {identifier('FG_IF_', name)} (UINT64_C(1) << {bit})"
                for bit, name in enumerate(conditions)
            ),
            condition_count=len(conditions),
            name_size=max(map(len, [*problems, *values, *conditions])) + 1,
            notice=json.dumps(EFA_FORK_SAFE_NOTICE),
        )
    )
    wording = bytearray(1)
    rows = [row(name, line, wording) for name in problems for line in problems[name].lines]
    (directory / "catalogue.c").write_text(
        SOURCE.format(
            problems=strings(problems),
            values=strings(values),
            conditions=strings(conditions),
            harmless_words=literal(words(HARMLESS_WORDS)),
            frameworks=literal(words(FRAMEWORKS)),
            wording="\n".join(literal(f"{text}\0") for text in wording.decode().split("\0")),
            lines="\n".join(rows),
        )
    )
