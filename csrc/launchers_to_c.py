"""Turns forkguard/_util/launchers.py into a C header at build time."""

from __future__ import annotations

from pathlib import Path

from forkguard._util.launchers import LAUNCHERS, LINEAGE_FIELD_WIDTH, RAYLET, SCHEDULERS, WITH_RANK
from forkguard._util.ranks import MAX_WORLD_SIZE


def write(directory: Path) -> None:
    constants = (f"FG_LAUNCHER_{row.name.upper().replace('-', '_')}" for row in WITH_RANK)
    rows = (f'{{"{row.name}", "{row.rank}", "{row.size}", "{row.launch_id}"}}' for row in WITH_RANK)
    commands = sorted({name for row in LAUNCHERS for name in row.programs + row.scripts})
    schedulers = (f'{{"{name}", "{" ".join(names)} "}}' for name, names in SCHEDULERS.items())
    (directory / "launchers.h").write_text(f"""\
/* Generated from forkguard/_util/launchers.py. */
#pragma once

enum {{ {", ".join(constants)}, FG_LAUNCHER_COUNT }};
#define FG_LAUNCHER_ROWS {", ".join(rows)}
#define FG_LAUNCHER_COMMANDS "{" ".join(commands)} " /* A space follows each. */
#define FG_LINEAGE_FIELD_WIDTH {LINEAGE_FIELD_WIDTH}
#define FG_SCHEDULER_ROWS {", ".join(schedulers)}
#define FG_RAYLET "{RAYLET}"
#define FG_MAX_WORLD_SIZE {MAX_WORLD_SIZE}
""")
