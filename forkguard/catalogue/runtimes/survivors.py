"""Libraries whose fork handlers stop their threads, or start new ones in the child."""

from forkguard.catalogue.runtimes.model import Runtime

RUNTIMES = (
    Runtime("OpenBLAS", ("/libopenblas", "/libscipy_openblas"), survives=True),
    # By symbol, because conda installs it under libgomp's name too.
    Runtime("LLVM or Intel OpenMP", symbol="__kmpc_fork_call", survives=True),
    Runtime("Arrow", ("/libarrow.so",), survives=True),
    Runtime("jemalloc", ("/libjemalloc",), thread_name="jemalloc_bg_thd", survives=True),
)
