"""A child gets an error from CUDA, and does not hang. csrc/adapters/cuda.c sees that error."""

from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import fix, why

RUNTIME = Runtime(
    "CUDA",
    ("/libcuda.so",),
    warning="CUDA was started {armed}. The child must not use CUDA.",
    why=(why("CUDA was started {armed}. A child that is forked after that cannot use it."),),
    last_fixes=(
        fix("or keep the child on the CPU, and move its results to the GPU in the parent"),
        fix("or fork before CUDA starts: torch.cuda.is_available() is enough to start it"),
    ),
)
