"""The progress threads of MPI and of the libraries under it."""

from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import fix

RUNTIME = Runtime(
    "MPI",
    ("/libmpi.", "/libmpich", "/libopen-pal", "/libopen-rte", "/libpmix"),
    first_fixes=(fix("call MPI in the rank only, and pass the child what it needs"),),
    does_spawn_help=False,
)
