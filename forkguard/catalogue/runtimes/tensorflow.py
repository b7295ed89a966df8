"""TensorFlow's thread pools, which start at the first operation."""

from forkguard.catalogue.runtimes.model import Runtime

RUNTIME = Runtime("TensorFlow", ("/libtensorflow", "/tensorflow/python/"), survives_import=True)
