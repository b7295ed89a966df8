"""The progress threads of MPI and of the libraries under it."""

from forkguard.catalogue.runtimes.model import Runtime

RUNTIME = Runtime("MPI", ("/libmpi.", "/libmpich", "/libopen-pal", "/libopen-rte", "/libpmix"))
