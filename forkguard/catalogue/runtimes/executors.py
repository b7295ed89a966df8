"""The standard library's pools. A child's copy counts on threads that it does not have."""

from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import fix


def _pool(name: str, starts_in: str, waits_in: str) -> Runtime:
    return Runtime(
        name,
        starts_in=(starts_in,),
        waits_in=(waits_in,),
        warning=f"A {name} started {{threads}} {{armed}}. The child must not use it.",
        first_fixes=(fix(f"create the {name} in the child, and do not use the parent's there"),),
        does_spawn_help=False,
    )


RUNTIMES = (
    _pool("ThreadPoolExecutor", "/concurrent/futures/thread.py", "/concurrent/futures/"),
    _pool("ProcessPoolExecutor", "/concurrent/futures/process.py", "/concurrent/futures/"),
    _pool("multiprocessing pool", "/multiprocessing/pool.py", "/multiprocessing/pool.py"),
)
