"""polars runs every query on its Rayon pool."""

from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import no_help

RUNTIME = Runtime(
    "polars",
    ("/_polars_runtime", "/polars/polars."),
    survives_import=True,
    last_fixes=(no_help("POLARS_MAX_THREADS=1: that thread is lost too"),),
)
