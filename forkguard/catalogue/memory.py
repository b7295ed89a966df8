"""Forks that corrupt registered memory, crash the child, or fail for lack of memory."""

from forkguard.catalogue import common
from forkguard.catalogue.terms import Problem, fix, headline, no_help, risky, why

_UNCERTAINTIES = (
    why(
        "An out-of-tree ib_core reports copy-on-fork, but MLNX_OFED's does so on every kernel.",
        "copy-on-fork-unknown out-of-tree-rdma",
    ),
    why(
        "forkguard could not find out whether the kernel has copy-on-fork.",
        "copy-on-fork-unknown",
        "out-of-tree-rdma",
    ),
    why(
        "Children do not inherit some pages, and forkguard did not see which library asked for it.",
        "marked-unseen",
    ),
)

_INSTALL_EARLIER = fix(
    "call forkguard.install() before the fabric starts, for a definite verdict",
    "marked-unseen installed",
)

_CORRUPTS_MEMORY = (
    headline("spawned the child, since a fork may endanger registered memory", "spawned"),
    headline("started the worker from the fork server, to protect registered memory", "served"),
    headline("cannot tell whether this fork endangers registered memory", "undecided"),
    headline("refused a fork that may corrupt registered memory", "refused"),
    headline("stopping the job at a fork that may corrupt registered memory", "aborted"),
    headline("this fork may corrupt registered memory on the cluster", "assumed"),
    headline("this fork may corrupt registered memory"),
    *common.ASSUMED,
    why(
        "The fabric registers memory there, and the kernel has no copy-on-fork.",
        "assumed",
        "undecided",
    ),
    why(
        "{pinned} is registered through {devices}, and this kernel has no copy-on-fork.",
        unless="copy-on-fork-unknown copy-on-fork",
    ),
    why("{pinned} is registered through {devices}.", "copy-on-fork-unknown"),
    *_UNCERTAINTIES,
    why(
        "The kernel does not copy pinned huge pages, and {huge_pages} of huge pages are mapped.",
        "copies-ordinary-pages",
    ),
    why(
        "When the parent next writes to such a page, the device silently keeps the old copy.",
        unless="undecided",
    ),
    why(
        "The kernel does not show what is registered through {devices}.",
        "undecided",
        "slingshot copy-on-fork-unknown marked-unseen nothing-pinned",
    ),
    why(
        "{devices} is open with nothing registered, but another thread may register memory now.",
        "nothing-pinned",
    ),
    why(
        "Slingshot's driver does not show what is registered through {devices}.",
        "slingshot undecided",
    ),
    why("The open RDMA devices could not be listed from /proc/self/fd.", "devices-hidden"),
    *common.origin("libibverbs"),
    *common.NOT_REDIRECTED,
    *common.REDIRECT,
    _INSTALL_EARLIER,
    fix(
        "a kernel with copy-on-fork: Linux 5.13 or newer, or one with the backport",
        unless="out-of-tree-rdma copy-on-fork",
    ),
    fix(
        "Linux 5.13 or newer; or ask your kernel's vendor whether it has the backport",
        "out-of-tree-rdma",
    ),
    fix("keep registered buffers out of huge pages", "copies-ordinary-pages"),
    *common.efa_fork_safe("efa from-1.13"),
    *common.AVOID_THE_FORK,
    risky(
        "RDMAV_FORK_SAFE=1 protects the parent, but workers may then crash",
        unless="slingshot out-of-tree-rdma",
    ),
    risky(
        "RDMAV_FORK_SAFE=1 protects the parent before rdma-core 51, but workers may then crash",
        "out-of-tree-rdma",
        "slingshot",
    ),
    risky(
        "with huge pages, also set RDMAV_HUGEPAGES_SAFE=1, or registration can fail",
        "copies-ordinary-pages",
        "efa slingshot",
    ),
    risky(
        "CXI_FORK_SAFE=1 CXI_FORK_SAFE_HP=1 protect the parent, but workers may then crash",
        "slingshot",
        "marked-by-cxi",
    ),
    no_help(
        "RDMAV_FORK_SAFE and FI_EFA_FORK_SAFE: Slingshot's library reads neither",
        "slingshot",
        tried=("RDMAV_FORK_SAFE", "IBV_FORK_SAFE", "FI_EFA_FORK_SAFE"),
    ),
    no_help("an exec soon after the fork: the parent may write before the exec"),
)

_CHILD_SEGFAULT = (
    headline("the child of this fork died on a page that it did not inherit", "crashed"),
    headline("spawned the child, since a forked one would lack some pages", "spawned"),
    headline("started the worker from the fork server, so it lacks no pages", "served"),
    headline(
        "the child of this fork lacks NCCL's registered pages, which is usually harmless",
        "only-nccl-pages undecided",
    ),
    headline("cannot tell whether the child of this fork may crash", "undecided"),
    headline("refused a fork whose child may crash", "refused"),
    headline("stopping the job at a fork whose child may crash", "aborted"),
    headline("the child of this fork may crash on the cluster", "assumed"),
    headline("the child of this fork may crash"),
    *common.ASSUMED,
    why("It got SIGSEGV at {address}, on a page that its parent had registered for RDMA."),
    why("Verbs fork support is on, so children do not inherit registered pages.", "marked"),
    why(
        "A child that uses any data on such a page dies by SIGSEGV, or reads garbage.",
        "marked",
        "crashed undecided",
    ),
    why("RDMAV_FORK_SAFE or IBV_FORK_SAFE turned that on.", "marked-by-variable"),
    why("FI_EFA_FORK_SAFE turned that on.", "marked-by-efa"),
    why("NCCL always turns fork support on, whatever the variables say.", "marked-by-nccl"),
    why(
        "A library turned that on by ibv_fork_init, as UCX and Open MPI's openib do.",
        "marked",
        "marked-by-variable marked-by-efa marked-by-nccl marked-unseen",
    ),
    why(
        "They are all NCCL's. Your data is on them only if you register host buffers with NCCL.",
        "only-nccl-pages",
    ),
    why(
        "CXI_FORK_SAFE keeps Slingshot's registered pages, and any data on them, from children.",
        "marked-by-cxi",
    ),
    *_UNCERTAINTIES,
    why("NCCL is loaded. If all those pages are NCCL's, this is harmless.", "marked marked-unseen"),
    *common.origin("libibverbs"),
    *common.NOT_REDIRECTED,
    fix(
        "give each host buffer that you register with NCCL whole pages; do not use it in children",
        "only-nccl-pages crashed",
    ),
    fix(
        "rdma-core 51 or newer: on this kernel it lets children inherit the pages",
        "marked-by-nccl copy-on-fork",
    ),
    fix(
        "unset RDMAV_FORK_SAFE and IBV_FORK_SAFE: this kernel copies pinned pages by itself",
        "marked-by-variable copy-on-fork",
        "marked-by-nccl",
    ),
    fix(
        "unset CXI_FORK_SAFE and CXI_FORK_SAFE_HP: this kernel copies pinned pages by itself",
        "marked-by-cxi copy-on-fork",
    ),
    fix(
        "set UCX_IB_FORK_INIT=n or OMPI_MCA_btl=^openib: this kernel needs no fork support, "
        "and the warning that UCX then prints at each fork is expected",
        "marked copy-on-fork",
        "marked-by-variable marked-by-efa marked-by-nccl marked-unseen",
    ),
    _INSTALL_EARLIER,
    *common.REDIRECT,
    fix(
        "a kernel with copy-on-fork (Linux 5.13 or newer), and then no fork-safe variable",
        unless="copy-on-fork marked-by-nccl",
    ),
    fix(
        "Linux 5.13 or newer together with rdma-core 51 or newer", "marked-by-nccl", "copy-on-fork"
    ),
    *common.except_where("only-nccl-pages", common.AVOID_THE_FORK),
    no_help(
        "a newer kernel alone: before rdma-core 51, children lack the pages on any kernel",
        "marked-by-variable",
        "copy-on-fork",
    ),
    no_help(
        "turning fork support off in UCX: NCCL turns it on again",
        "marked-by-nccl",
        tried=("UCX_IB_FORK_INIT",),
    ),
)

_FORK_ENOMEM = (
    headline("this fork failed for lack of memory"),
    why(
        "The kernel must copy pinned huge pages for the child, and too few are free: {shortage}.",
        "huge-pages-short",
    ),
    why(
        "The kernel's overcommit policy needs room for a copy of this process: {shortage}.",
        "overcommit",
    ),
    why(
        "The cause is unknown: it may be huge pages, overcommit or a memory limit.",
        unless="huge-pages-short overcommit",
    ),
    fix("export FI_EFA_USE_HUGE_PAGE=0", "efa from-1.19", "overcommit"),
    fix(
        "export FI_EFA_USE_HUGE_PAGE=0, which needs libfabric 1.19 or newer",
        "efa",
        "overcommit from-1.19",
    ),
    fix("reserve more huge pages (sysctl vm.nr_hugepages)", unless="overcommit"),
    fix("sysctl vm.overcommit_memory=1, more swap, or a smaller parent", unless="huge-pages-short"),
    *common.USE_SERVER,
    *common.AVOID_THE_FORK,
    no_help("more ordinary memory, or vm.overcommit_memory", "huge-pages-short"),
    no_help("more huge pages", "overcommit"),
)

PROBLEMS = {
    "fork-corrupts-memory": Problem(
        "a fork may corrupt registered memory",
        "wrong data after a fork, and no error",
        "When the parent next writes to a registered page, it gets a new copy, and the device "
        "keeps using the old one. That lasts after the child has exited.",
        _CORRUPTS_MEMORY,
    ),
    "child-segfault": Problem(
        "a child died on a page that it did not inherit",
        'a DataLoader worker "killed by signal: Segmentation fault"',
        "Fork support keeps registered pages from children. A child dies when it touches any "
        "object on such a page, so the crash seems random.",
        _CHILD_SEGFAULT,
    ),
    "fork-enomem": Problem(
        "a fork failed for lack of memory",
        '"Cannot allocate memory" at a fork',
        "The kernel lacks huge pages to copy the pinned ones, or its overcommit policy refuses.",
        _FORK_ENOMEM,
    ),
}
