"""GNU OpenMP, which PyTorch and scikit-learn use. csrc/adapters/openmp.c catches the call."""

from forkguard.catalogue.common import option
from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import fix

RUNTIME = Runtime(
    "OpenMP",
    ("/libgomp",),
    warning="OpenMP started {threads} {armed}. The child must use OpenMP with one thread only.",
    last_fixes=(
        fix("or keep the child at one thread: torch.set_num_threads(1), omp_set_num_threads(1)"),
        *option("mode", "fix", "gives the child new OpenMP threads", "", "fix-mode"),
    ),
)
