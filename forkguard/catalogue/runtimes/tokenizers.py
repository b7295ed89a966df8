"""tokenizers turns its Rayon pool off in a child, unless TOKENIZERS_PARALLELISM is set."""

from forkguard.catalogue.common import option
from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import fix

RUNTIME = Runtime(
    "tokenizers",
    ("/tokenizers/tokenizers.",),
    child_variable="TOKENIZERS_PARALLELISM=false",
    warning="tokenizers started {threads} {armed}. "
    "The child must not use it with TOKENIZERS_PARALLELISM=true.",
    first_fixes=(fix("unset TOKENIZERS_PARALLELISM, or set it to false"),),
    last_fixes=option("mode", "fix", "sets it to false in the child alone", "", "fix-mode"),
)
