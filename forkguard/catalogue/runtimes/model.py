"""What the catalogue says about one runtime."""

from __future__ import annotations

from typing import NamedTuple

from forkguard.catalogue.terms import Line, why

STARTED = "{runtime} started {threads} {armed}."
NOT_COPIED = (
    why(f"{STARTED} A fork does not copy them.", unless="one-thread"),
    why(f"{STARTED} A fork does not copy it.", "one-thread"),
)


class Runtime(NamedTuple):
    """A path matches if it contains one of the given parts. No part may have a space."""

    name: str
    libraries: tuple[str, ...] = ()  # the native libraries that run its threads
    symbol: str = ""  # A library that defines it belongs to the runtime, whatever its path.
    thread_name: str = ""  # for threads that it starts without calling our pthread_create
    starts_in: tuple[str, ...] = ()  # the Python files that start or run its threads
    # The Python files in which a child waits for them. With no `starts_in`, for any Python thread.
    waits_in: tuple[str, ...] = ()

    survives: bool = False  # It works in a forked child, so its threads arm nothing.
    survives_import: bool = False  # The threads that its import starts arm nothing.
    polls: bool = False  # A child that is stuck in it polls, where others wait on a futex.
    child_variable: str = ""  # "NAME=value", for --mode fix to put in place of NAME in a child

    warning: str = f"{STARTED} The child must not use {{runtime}}."  # for child-may-hang
    why: tuple[Line, ...] = NOT_COPIED
    first_fixes: tuple[Line, ...] = ()  # before the advice to spawn
    does_spawn_help: bool = True  # False if its objects cannot reach a spawned or served worker
    last_fixes: tuple[Line, ...] = ()
