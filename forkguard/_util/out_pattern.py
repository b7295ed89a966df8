"""The setting `out`, in which %u is the user, %j the batch job and %% a percent sign."""

from __future__ import annotations

import functools
import os
import re
from typing import Callable

from forkguard._util import ranks

_PLACEHOLDER = "%[uj%]"


@functools.lru_cache(maxsize=None)
def user_name(uid: int) -> str:
    """Return the number if it has no name here, as in many containers."""
    import pwd

    try:
        return pwd.getpwuid(uid).pw_name.replace("/", "_")
    except KeyError:
        return str(uid)


def literal(text: str) -> str:
    return text.replace("%", "%%")


def _fill(pattern: str, user: Callable[[], str], job: Callable[[], str]) -> str:
    values: dict[str, Callable[[], str]] = {"%u": user, "%j": job, "%%": lambda: "%"}
    return re.sub(_PLACEHOLDER, lambda m: values[m[0]](), pattern) if "%" in pattern else pattern


def _own_name() -> str:
    return user_name(os.geteuid())


def for_job(pattern: str, job: str | None) -> str:
    # Outside a job the name has the user in it, or the first user's would lock the others out.
    return _fill(pattern, _own_name, lambda: job or f"no-job-{_own_name()}")


def expand(pattern: str) -> str:
    return for_job(pattern, ranks.batch_job())


def directories(pattern: str, *, of_every_user: bool) -> list[str]:
    """Return those that exist, for any job."""
    from glob import escape, glob

    user = (lambda: "*") if of_every_user else lambda: escape(_own_name())
    return sorted(glob(_fill(escape(pattern), user, lambda: "*")))


def first_own_level(pattern: str) -> str | None:
    """Return the outermost directory that has the user or the job in its name, if any."""
    levels = pattern.split("/")
    for depth, level in enumerate(levels, 1):
        if {"%u", "%j"}.intersection(re.findall(_PLACEHOLDER, level)):
            return expand("/".join(levels[:depth]))
    return None
