"""The job's own Python threads, and the locks that any thread can hold at a fork."""

from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import fix, why

_NEVER_RELEASED = "A fork does not copy the thread, so the child's lock is never released."

RUNTIMES = (
    Runtime(
        "threading",
        warning="{thread} was started {armed}. The child must not take a lock that it holds.",
    ),
    Runtime(
        "lock",
        why=(
            why(
                f"{{thread}}, started {{armed}}, held the lock at the fork. {_NEVER_RELEASED}",
                unless="holder-guessed",
            ),
            why(
                "{thread}, started {armed}, or another thread held the lock at the fork. "
                + _NEVER_RELEASED,
                "holder-guessed",
            ),
        ),
        first_fixes=(
            fix("fork before that thread starts, or give the child a new lock in a fork handler"),
        ),
    ),
    Runtime(
        "import",
        waits_in=("importlib._bootstrap>", "/importlib/_bootstrap.py"),
        why=(
            why(
                "{thread}, started {armed}, or another thread was importing that module at the "
                "fork. The child waits for the import's lock, which is never released."
            ),
        ),
        first_fixes=(fix("import the module before that thread starts"),),
    ),
)
