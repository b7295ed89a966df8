"""Turns pytest's flags and ini options into settings."""

from __future__ import annotations

import argparse
import os

import pytest

from forkguard.config import settings, values
from forkguard.errors import SettingError
from forkguard.pytest_plugin import ASSUME_FROM, OPTIONS, flag, ini_value

_ON, _OFF = ("on", "true"), ("off", "false")


def restore_path_argument(
    args: list[str], parser: pytest.Parser, flags: argparse.Namespace
) -> None:
    """In `--forkguard tests/`, argparse takes the path for a mode. Make it a path again."""
    for position, (word, following) in enumerate(zip(args, args[1:])):
        is_mode = following in (*values.MODES, *_ON, *_OFF) and not os.path.exists(following)
        if word == flag("forkguard") and not is_mode:
            args[position] += "=on"
    again = parser.parse_known_args(args)
    flags.forkguard, flags.file_or_dir = again.forkguard, again.file_or_dir


def assumes_from_start(config: pytest.Config, flags: argparse.Namespace, profile: str) -> bool:
    given = getattr(flags, ASSUME_FROM)
    when = ini_value(config, ASSUME_FROM) or "fabric" if given is None else given
    if when not in ("fabric", "start"):
        raise SettingError(f"{flag(ASSUME_FROM)}: {when!r:.80} is neither fabric nor start")
    if given and not profile:
        raise SettingError(f"{flag(ASSUME_FROM)} needs a profile: add --forkguard-assume=PROFILE")
    return when == "start"


def choose(config: pytest.Config, flags: argparse.Namespace) -> settings.Settings | None:
    """Return None if the plugin is switched off."""
    if settings.is_disabled():
        return None
    given: dict[str, object] = {}
    for option in (option for option in OPTIONS if option != ASSUME_FROM):
        name = option.partition("_")[2] or "mode"
        # A bare --forkguard names no mode, so it does not override the ini option's.
        sources = [(getattr(flags, option), flag(option), "")]
        if ini_value(config, option):
            origin = f"{config.inipath}: {option}" if config.inipath else option
            directory = config.inipath.parent if config.inipath else config.rootpath
            sources.append((ini_value(config, option), origin, str(directory)))
        for value, origin, base in sources:
            if value is None or name in given or (name == "mode" and value.lower() in _ON):
                continue
            if name != "mode" or value.lower() not in _OFF:
                given[name] = settings.read(name, value, origin, base) or "off"
            elif not base or all(getattr(flags, other) is None for other in OPTIONS):
                return None
    # With a profile nothing really aborts, so the test can run to its end.
    default_mode = "log" if settings.resolve(given).assume else "raise"
    return settings.resolve(given, default_mode=default_mode)
