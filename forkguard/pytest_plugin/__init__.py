"""The pytest plugin's options. Every pytest imports this file, so the rest is imported lazily."""

from __future__ import annotations

from typing import TYPE_CHECKING, Generator, Sequence

import pytest

if TYPE_CHECKING:
    from forkguard.records.sites import ForkEvent

MARKER = "forkguard_allow"
SESSION_PLUGIN = "forkguard-session"  # registered only while forkguard is on
ASSUME_FROM = "forkguard_assume_from"
OPTIONS = {
    "forkguard": (
        "MODE",
        "fail the test that makes a dangerous fork. MODE is raise (the default), log (the default "
        "with a profile), abort, spawn, fix, on or off",
    ),
    "forkguard_assume": (
        "PROFILE",
        "assess forks as on a cluster: efa-2026, infiniband-2026, efa, verbs, or a file from "
        "`forkguard doctor --save`",
    ),
    ASSUME_FROM: (
        "WHEN",
        "apply the profile from the start of the fabric (fabric, the default) or of pytest (start)",
    ),
    "forkguard_baseline": ("FILE", "accept the findings in this file"),
    "forkguard_out": ("DIR", "where the records go (default: your state directory)"),
}


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("forkguard", "dangerous forks")
    for option, (metavar, text) in OPTIONS.items():
        optional_value = {"nargs": "?", "const": "on"} if option == "forkguard" else {}
        group.addoption(flag(option), metavar=metavar, help=text, **optional_value)
        parser.addini(option, text)


def ini_value(config: pytest.Config, option: str) -> str:
    try:
        return str(config.getini(option))
    except TypeError as error:
        raise pytest.UsageError(str(error)) from None


def _is_enabled(config: pytest.Config, flags: object) -> bool:
    has_flag = any(getattr(flags, option, None) is not None for option in OPTIONS)
    return has_flag or bool(ini_value(config, "forkguard"))


# A wrapper runs before conftest files load, and before pytest captures the standard error.
@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, object, None]:
    flags = early_config.known_args_namespace
    if _is_enabled(early_config, flags) and not (flags.help or flags.version):
        # pytest would rewrite the asserts of all our modules, which makes importing them slow.
        getattr(early_config.pluginmanager.rewrite_hook, "_must_rewrite", set()).discard(
            "forkguard"
        )
        from forkguard.pytest_plugin import options, session

        options.restore_path_argument(args, parser, flags)
        session.start(early_config, flags)
    yield


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{MARKER}: accept the forks of this test, its threads and its children"
    )
    is_late = not hasattr(config.known_args_namespace, "forkguard")  # A conftest file loaded us.
    if is_late and _is_enabled(config, config.option):
        from forkguard.pytest_plugin import session

        session.start(config, config.option)


@pytest.fixture
def forkguard_events(pytestconfig: pytest.Config) -> Sequence[ForkEvent]:
    """The forks of this test and of its children so far. Without --forkguard, skips the test."""
    plugin = pytestconfig.pluginmanager.get_plugin(SESSION_PLUGIN)
    if plugin is None:
        pytest.skip("the forkguard_events fixture needs --forkguard")
    events: Sequence[ForkEvent] = plugin.events
    return events
