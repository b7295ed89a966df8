"""Which variables are useless or harmful in which release, and which ones to try as a cure."""

from __future__ import annotations

import re
from functools import partial
from typing import Callable, Mapping, NamedTuple, Tuple

Release = Tuple[int, ...]
Environment = Mapping[str, str]

_VERBS_VARIABLES = ("RDMAV_FORK_SAFE", "IBV_FORK_SAFE")
_KNOWN = (
    *_VERBS_VARIABLES,
    "RDMAV_HUGEPAGES_SAFE",
    "FI_EFA_FORK_SAFE",
    "FI_EFA_USE_HUGE_PAGE",
    "CXI_FORK_SAFE",
    "CXI_FORK_SAFE_HP",
    "FI_PROVIDER",
    "OMPI_MCA_btl",
    "OMPI_MCA_mtl",
    "OMPI_MCA_pml",
    "OMPI_MCA_mpi_warn_on_fork",
    "UCX_IB_FORK_INIT",
)
_MISSPELT = re.compile(
    r"(FI|EFA|OFI|CXI|RDMAV?|IBV?)_(\w+_)?(FORK_?SAFE|SAFE_?FORK)(_HP)?", re.IGNORECASE
)


class Stack(NamedTuple):
    """What doctor has found on a host."""

    environment: Environment
    libfabrics: tuple[Release, ...] = ()
    rdma_cores: tuple[Release, ...] = ()
    open_mpi: Release | None = None
    has_rdma: bool = False  # a verbs device
    has_efa: bool = False
    has_slingshot: bool = False
    has_huge_pages: bool = False
    copy_on_fork: bool = False  # False if it is unknown, too
    problems: frozenset[str] = frozenset()
    problems_under_mpi: frozenset[str] = frozenset()
    possible_problems: frozenset[str] = frozenset()  # with those of an unknown verdict

    def has_libfabric(self, start: Release = (), before: Release = (1000,)) -> bool:
        return any(start <= release < before for release in self.libfabrics)

    def has_only_libfabric_before(self, release: Release) -> bool:
        return self.has_libfabric() and not self.has_libfabric(release)


class Remark(NamedTuple):
    name: str
    value: str
    effect: str  # useless or harmful
    why: str


class _Rule(NamedTuple):
    effect: str
    names: tuple[str, ...]
    why: str
    holds: Callable[[Stack, str], bool]  # given the variable's value


_useless, _harmful = partial(_Rule, "useless"), partial(_Rule, "harmful")


def _is_off(value: str) -> bool:
    return value.lower() in ("", "0", "no", "n", "false", "off")


def turns_verbs_fork_support_on(environment: Environment) -> bool:
    return any(environment.get(name, "0") != "0" for name in _VERBS_VARIABLES)


def _asks_for_fork_support(environment: Environment) -> bool:
    is_verbs_on = any(name in environment for name in _VERBS_VARIABLES)
    return is_verbs_on or not _is_off(environment.get("FI_EFA_FORK_SAFE", ""))


def _aborts_without_efa(stack: Stack) -> bool:
    return "efa-fork-abort" in stack.problems and stack.has_libfabric((1, 11), (1, 11, 2))


def _marks_pages_needlessly(stack: Stack) -> bool:
    return stack.copy_on_fork and any(release < (51,) for release in stack.rdma_cores)


def _libfabric_reads_its_variables(stack: Stack, start: Release = (1, 13)) -> bool:
    """From 1.13.1 libfabric ignores them if rdma-core 35+ says that fork support is unneeded."""
    is_unneeded = stack.copy_on_fork and all(release >= (35,) for release in stack.rdma_cores)
    return stack.has_libfabric(start, (1, 13, 1)) if is_unneeded else stack.has_libfabric(start)


def _has_only_slingshot(stack: Stack) -> bool:
    """False with an old libfabric too: the verbs variables stop its abort on any host."""
    return stack.has_slingshot and not (stack.has_rdma or stack.has_libfabric((1, 11), (1, 11, 2)))


# The first rule that holds for a variable is the one shown.
_RULES = (
    _useless(
        (*_VERBS_VARIABLES, "RDMAV_HUGEPAGES_SAFE", "FI_EFA_FORK_SAFE"),
        "Slingshot's library reads only CXI_FORK_SAFE and CXI_FORK_SAFE_HP",
        lambda stack, _: _has_only_slingshot(stack),
    ),
    _harmful(
        _VERBS_VARIABLES,
        "libfabric reads any value as on and rdma-core 40+ reads 0 as off: "
        "the abort can be silenced with nothing protected",
        lambda _, value: value == "0",
    ),
    _harmful(
        _VERBS_VARIABLES,
        "with EFA and MPI it makes libfabric 1.11.1 to 1.12.1 abort at start",
        lambda stack, _: stack.has_efa and stack.has_libfabric((1, 11, 1), (1, 13)),
    ),
    _harmful(
        _VERBS_VARIABLES,
        "this kernel does not need it, and before rdma-core 51 it still takes pages from children",
        lambda stack, _: _marks_pages_needlessly(stack),
    ),
    _useless(
        _VERBS_VARIABLES,
        "this kernel copies pinned pages by itself",
        lambda stack, _: stack.copy_on_fork and not stack.has_libfabric(before=(1, 13, 1)),
    ),
    _harmful(
        _VERBS_VARIABLES,
        "without RDMAV_HUGEPAGES_SAFE=1, registering part of a huge page fails",
        lambda stack, _: (
            stack.has_rdma
            and stack.has_huge_pages
            and not stack.has_efa
            and "RDMAV_HUGEPAGES_SAFE" not in stack.environment
        ),
    ),
    _harmful(
        ("RDMAV_HUGEPAGES_SAFE",),
        "together with fork support, it keeps libfabric 1.13+ from using EFA",
        lambda stack, _: (
            stack.has_efa
            and _libfabric_reads_its_variables(stack)
            and _asks_for_fork_support(stack.environment)
        ),
    ),
    _useless(
        ("FI_EFA_FORK_SAFE",),
        "libfabric reads it only from 1.13",
        lambda stack, _: stack.has_only_libfabric_before((1, 13)),
    ),
    _useless(
        ("FI_EFA_FORK_SAFE",),
        "libfabric 1.13.1+ does not read it on a kernel with copy-on-fork",
        lambda stack, _: stack.has_libfabric() and not _libfabric_reads_its_variables(stack),
    ),
    _useless(
        ("FI_EFA_USE_HUGE_PAGE",),
        "libfabric reads it only from 1.19",
        lambda stack, _: stack.has_only_libfabric_before((1, 19)),
    ),
    _harmful(
        ("FI_EFA_USE_HUGE_PAGE",),
        "with a fork-safe variable and no copy-on-fork, it makes libfabric abort at start",
        lambda stack, value: (
            not _is_off(value)
            and stack.has_efa
            and _libfabric_reads_its_variables(stack, (1, 19))
            and _asks_for_fork_support(stack.environment)
        ),
    ),
    _harmful(
        ("CXI_FORK_SAFE",),
        "this kernel does not need it, and any value still takes pages from children here",
        lambda stack, _: (
            stack.has_slingshot and stack.copy_on_fork and "child-segfault" in stack.problems
        ),
    ),
    _useless(
        ("CXI_FORK_SAFE", "CXI_FORK_SAFE_HP"),
        "this kernel copies pinned pages by itself",
        lambda stack, _: stack.has_slingshot and stack.copy_on_fork,
    ),
    _harmful(
        ("CXI_FORK_SAFE",),
        "without CXI_FORK_SAFE_HP=1, registering part of a huge page fails",
        lambda stack, _: (
            stack.has_slingshot
            and stack.has_huge_pages
            and "CXI_FORK_SAFE_HP" not in stack.environment
        ),
    ),
    _useless(
        ("FI_PROVIDER",),
        "libfabric 1.11.0 and 1.11.1 arm their handler whichever provider is chosen",
        lambda stack, value: _aborts_without_efa(stack) and not _selects(value, "efa"),
    ),
    _useless(
        ("OMPI_MCA_mtl",),
        "alone it does not stop the abort: Open MPI's ofi BTL starts libfabric too",
        lambda stack, value: (
            "efa-fork-abort" in stack.problems_under_mpi
            and not _selects(value, "ofi")
            and not shuts_out_libfabric(stack.environment)
        ),
    ),
    _useless(
        ("OMPI_MCA_mpi_warn_on_fork",),
        "it hides Open MPI's own warning, and does nothing about libfabric's abort",
        lambda stack, _: "efa-fork-abort" in stack.problems,
    ),
    _useless(
        ("OMPI_MCA_mpi_warn_on_fork",),
        "Open MPI 5 never prints that warning",
        lambda stack, _: (stack.open_mpi or ()) >= (5,),
    ),
)


def affecting_forks(environment: Environment) -> dict[str, str]:
    names = (name for name in environment if name in _KNOWN or _MISSPELT.fullmatch(name))
    return {name: environment[name] for name in sorted(names)}


def remarks(stack: Stack) -> tuple[Remark, ...]:
    found = []
    for name, value in affecting_forks(stack.environment).items():
        rules = (r for r in _RULES if name in r.names and r.holds(stack, value))
        rule = next(rules, None)
        if rule:
            found.append(Remark(name, value, rule.effect, rule.why))
        elif name not in _KNOWN:
            why = "libraries read only FI_EFA_FORK_SAFE, RDMAV_FORK_SAFE and CXI_FORK_SAFE"
            found.append(Remark(name, value, "useless", why))
    return tuple(found)


class Change(NamedTuple):
    name: str
    value: str | None  # None unsets it.


class Remedy(NamedTuple):
    applies: Callable[[Stack], bool]
    changes: Callable[[Environment], tuple[Change, ...]]
    caution: str = ""


def _selects(selection: str, component: str) -> bool:
    """Read a component list of Open MPI or libfabric. A leading ^ makes it a list of exclusions."""
    is_listed = component in selection.lstrip("^").split(",")
    return not selection or is_listed != selection.startswith("^")


def shuts_out_libfabric(environment: Environment) -> bool:
    return not _selects(environment.get("OMPI_MCA_btl", ""), "ofi")


def _without(environment: Environment, framework: str, *components: str) -> Change:
    """Take components out of an Open MPI list, and keep the rest of the user's choice."""
    name = f"OMPI_MCA_{framework}"
    selection = environment.get(name, "")
    listed = list(filter(None, selection.lstrip("^").split(",")))
    remaining = [component for component in listed if component not in components]
    if remaining and not selection.startswith("^"):
        return Change(name, ",".join(remaining))
    return Change(name, "^" + ",".join([*components, *remaining]))


def _open_mpi_aborts(stack: Stack) -> bool:
    """False with EFA or Slingshot, where the job needs libfabric for its network."""
    is_needed = stack.has_efa or stack.has_slingshot
    return bool(stack.open_mpi) and "efa-fork-abort" in stack.problems_under_mpi and not is_needed


def _setting(**values: str | None) -> Callable[[Environment], tuple[Change, ...]]:
    return lambda _: tuple(Change(*item) for item in values.items())


_UCX_WARNS = (
    "With UCX_IB_FORK_INIT=n, UCX warns of data corruption at each fork. "
    "That is expected, and harmless on this kernel."
)

# Least intrusive first. doctor recommends a remedy only after a probe with it has passed.
REMEDIES = (
    Remedy(
        lambda stack: (
            stack.has_libfabric((1, 13))
            and (
                "efa-fork-abort" in stack.problems
                or (stack.has_efa and "fork-corrupts-memory" in stack.problems)
            )
        ),
        _setting(FI_EFA_FORK_SAFE="1"),
    ),
    Remedy(
        lambda stack: _open_mpi_aborts(stack) and not stack.has_rdma,
        lambda environment: (_without(environment, "btl", "ofi", "openib", "uct"),),
        "OMPI_MCA_btl cures MPI's use of libfabric, not a program that starts libfabric by itself.",
    ),
    Remedy(
        _open_mpi_aborts,
        lambda environment: tuple(_without(environment, each, "ofi") for each in ("btl", "mtl")),
        "Without its ofi components, Open MPI may be slower on an RDMA network.",
    ),
    Remedy(
        lambda stack: "efa-fork-abort" in stack.problems and not stack.has_rdma,
        _setting(RDMAV_FORK_SAFE="1"),
        "Set RDMAV_FORK_SAFE only on hosts with no RDMA device: on others, children may crash.",
    ),
    Remedy(
        lambda stack: "child-segfault" in stack.problems and stack.copy_on_fork,
        _setting(RDMAV_FORK_SAFE=None, IBV_FORK_SAFE=None),
    ),
    Remedy(
        lambda stack: "child-segfault" in stack.problems and not stack.copy_on_fork,
        _setting(RDMAV_FORK_SAFE=None, IBV_FORK_SAFE=None),
        "With no fork-safe variable, this kernel is safe only while no huge page is registered.",
    ),
    Remedy(
        lambda stack: (
            "child-segfault" in stack.problems and stack.has_slingshot and stack.copy_on_fork
        ),
        _setting(CXI_FORK_SAFE=None, CXI_FORK_SAFE_HP=None),
    ),
    Remedy(
        lambda stack: "child-segfault" in stack.problems_under_mpi and stack.copy_on_fork,
        _setting(UCX_IB_FORK_INIT="n"),
        _UCX_WARNS,
    ),
    Remedy(
        lambda stack: (
            "child-segfault" in stack.problems_under_mpi
            and stack.copy_on_fork
            and bool(stack.open_mpi)
        ),
        lambda environment: (
            Change("UCX_IB_FORK_INIT", "n"),
            _without(environment, "btl", "openib"),
        ),
        f"Without openib, Open MPI needs UCX or libfabric to use the RDMA network. {_UCX_WARNS}",
    ),
    Remedy(
        lambda stack: (
            "fork-corrupts-memory" in stack.possible_problems
            and stack.has_rdma
            and not (stack.has_efa or stack.copy_on_fork)
        ),
        _setting(RDMAV_FORK_SAFE="1", RDMAV_HUGEPAGES_SAFE="1"),
        "RDMAV_FORK_SAFE protects the parent, but a child that touches a registered page crashes.",
    ),
    Remedy(
        lambda stack: (
            "fork-corrupts-memory" in stack.possible_problems
            and stack.has_slingshot
            and not stack.copy_on_fork
        ),
        _setting(CXI_FORK_SAFE="1", CXI_FORK_SAFE_HP="1"),
        "CXI_FORK_SAFE protects the parent, but a child that touches a registered page crashes.",
    ),
)
