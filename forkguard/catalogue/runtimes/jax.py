"""XLA's thread pools, which start at the first computation."""

from forkguard.catalogue.runtimes.model import Runtime

RUNTIME = Runtime("JAX", ("/jaxlib/", "/jax_plugins/"))
