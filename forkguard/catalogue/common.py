"""Lines that several problems share."""

from __future__ import annotations

from forkguard.catalogue.terms import Line, fix, why


def origin(library: str) -> tuple[Line, ...]:
    return (
        why(f"{{loader}} loaded {library} at {{loaded_at}}."),
        why(f"{{loader}} loaded {library}.", unless="known-load-line"),
        why(f"The job loaded {library} at {{loaded_at}}.", unless="known-loader"),
        why(f"The job loaded {library} before forkguard.install() at {{installed_at}}."),
    )


def option(flag: str, value: str, effect: str, when: str, unless: str) -> tuple[Line, ...]:
    """Advise a setting as a flag of `run` or an argument of install(), whichever is in use."""
    return (
        fix(f"forkguard run --{flag} {value} ... {effect}", when, f"installed {unless}"),
        fix(f'forkguard.install({flag}="{value}") {effect}', f"installed {when}", unless),
    )


def except_where(condition: str, lines: tuple[Line, ...]) -> tuple[Line, ...]:
    return tuple(line._replace(unless=f"{line.unless} {condition}") for line in lines)


_ASSUMED = "This is an assumption, from the profile {profile}, which applies from {hazard_from}."
ASSUMED = (
    why(_ASSUMED, unless="efa-of-2021"),
    why(f"{_ASSUMED} It is the stack of 2021: today's is efa-2026.", "efa-of-2021"),
)

NOT_REDIRECTED = (
    why("A preexec_fn needs a real fork, so the call cannot be spawned.", "preexec-fn", "cured"),
    why(
        "Only subprocess-style calls can be spawned, and this is os.fork() or a native fork.",
        "spawn-mode",
        "cured subprocess",
    ),
    why(
        "The call cannot be spawned, since that needs Python 3.8 or newer.",
        "spawn-mode subprocess before-python-3.8",
    ),
)

USE_SERVER = option(
    "workers",
    "server",
    "forks workers from a clean process",
    "workers",
    "skippable cured before-python-3.8",
)

REDIRECT = (
    *option(
        "mode",
        "spawn",
        "starts the child without a fork",
        "subprocess",
        "skippable spawn-mode fix-mode preexec-fn before-python-3.8",
    ),
    *USE_SERVER,
)


def efa_fork_safe(when: str) -> tuple[Line, ...]:
    cure = "export FI_EFA_FORK_SAFE=1 before the job starts"
    clashing = "and unset FI_EFA_USE_HUGE_PAGE and RDMAV_HUGEPAGES_SAFE"
    return (
        fix(cure, when, "huge-pages-demanded"),
        fix(f"{cure}, {clashing}", f"{when} huge-pages-demanded"),
    )


AVOID_THE_FORK = (
    fix("num_workers=0 avoids the fork, at the cost of the workers", "data-loader"),
    fix(
        "Python 3.10 or newer, whose subprocess forks only for preexec_fn, user or group",
        "subprocess before-python-3.10",
    ),
    fix(
        "drop preexec_fn, user and group from the call: subprocess then does not fork",
        "subprocess",
        "before-python-3.10",
    ),
    fix(
        "drop preexec_fn: start_new_session and umask cover its usual uses",
        "preexec-fn before-python-3.10",
    ),
    fix("start the workers before the fabric starts", "workers", "data-loader"),
    fix("fork before the fabric starts, or use posix_spawn", unless="workers subprocess"),
)
