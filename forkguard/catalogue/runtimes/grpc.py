"""With its fork support on, gRPC stops its threads before a fork, and none is lost."""

from forkguard.catalogue.runtimes.model import Runtime
from forkguard.catalogue.terms import fix

RUNTIME = Runtime(
    "gRPC",
    ("/cygrpc.", "/libgrpc.so"),
    polls=True,
    first_fixes=(fix("export GRPC_ENABLE_FORK_SUPPORT=1, and open a new channel in the child"),),
)
