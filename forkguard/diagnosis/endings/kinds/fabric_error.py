"""The network failed under NCCL, libfabric or UCX. A dead peer looks the same, and comes first."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, next_step, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import Match
from forkguard.diagnosis.logs.programs import launchers
from forkguard.diagnosis.logs.signatures import Signature

_COMPLETION = Signature(
    "Got completion",
    r"""NET/IB: Got completion (?:from peer ([\d.]{7,15})<\d+> | from peer [^\0]{0,80}?)?
    with (?:error|status=(?:[A-Z_]{1,40}\()?) (?P<detail>\d{1,2}) \D""",
    is_witness=True,
    is_final=True,
)
_OTHER_ERROR = Signature(
    "completed with error|Transport retry count exceeded|OFI poll failed",
    r"""NET/OFI Request [^\0]{0,80}? completed with error | retry count exceeded on
    | OFI poll failed""",
    is_witness=True,
    is_final=True,
)
# These two have the host as their first field.
_ON_HOST = r"(?<![\w.-])([\w.-]{1,255}):\d+:\d+ \[\d+\] [^\n]{0,80}?"
_PORT_ERROR = Signature(
    "Got async |async fatal event",
    rf"{_ON_HOST}NET/IB ?: \S+ (?:Got async (?:error )?event ?: port error|async fatal event)",
    keeps_spaces=True,
)
_ADDRESS = Signature(
    "Bootstrap",
    rf"{_ON_HOST}Bootstrap ?: Using [\w.-]+:(?P<detail>[\d.]{{7,15}})<",
    is_clue=True,
    keeps_spaces=True,
)
_RETRIES_EXCEEDED, _LOCAL_PROTECTION = "12", "4"

_LINES = (
    headline("the network refused a transfer: a local protection error", "local"),
    headline("the network lost the host {host}"),
    headline("the network failed, or a peer that the log does not show has died"),
    why("The adapter may not reach that memory. That is the host's setup, not a peer.", "local"),
    why("That host reports an error on its own port.", "port"),
    why("Every failed transfer was to {address}."),
    why("A dead peer gives the same error, but the log shows no earlier death.", unless="local"),
    fix(
        "try NCCL_NET_GDR_LEVEL=LOC: if that helps, check ACS, the IOMMU and nvidia-peermem",
        "local",
    ),
    fix("check the link with ibstat, and leave {host} out until it is mended"),
    fix("look for a crash or an oom kill in the other hosts' logs", unless="local port"),
    fix("if it recurs on the same hosts, report them to the administrators", unless="local port"),
)


def _suspect(evidence: Evidence, completions: list[Match]) -> Culprit:
    """One witness's word against a peer may be its own link's fault, so it takes two, or a port."""
    lost = [match for match in completions if match.detail == _RETRIES_EXCEEDED]
    ports = evidence.standing(_PORT_ERROR)
    hosts = {match.fields[0] for match in ports}
    addresses = {match.fields[0] for match in lost if match.fields[0]}
    address = addresses.pop() if len(addresses) == 1 else ""
    owners = {m.fields[0] for m in evidence.matches.of(_ADDRESS) if m.detail == address}
    witnesses = evidence.writers(lost)
    on_hosts = [host for host, ranks in evidence.roster.hosts.items() if ranks & witnesses]
    hosts = hosts or (owners if len(on_hosts) > 1 else set())
    host = hosts.pop().partition(".")[0] if len(hosts) == 1 else ""
    ranks = evidence.roster.hosts.get(host, set())
    if len(ranks) != 1:  # Each rank of a host may have its own adapter.
        ranks = evidence.writers(ports) if host and len(evidence.writers(ports)) == 1 else set()
    conditions = ["port"] if ports and host else []
    conditions += ["other-library"] * (completions[0].kind is _OTHER_ERROR)
    values = {"host": host, "address": address}
    return Culprit(Tier.TIMEOUT, [*ports[:1], *completions], ranks, conditions, values)


def _blame(evidence: Evidence) -> Culprit | None:
    completions = evidence.standing(_COMPLETION)
    if local := [match for match in completions if match.detail == _LOCAL_PROTECTION]:
        return Culprit(Tier.TIMEOUT, local, (), ["local"])
    if errors := completions or evidence.standing(_OTHER_ERROR):
        return _suspect(evidence, errors)
    lost = evidence.standing(launchers.NCCL_PEER_LOST)
    return Culprit(Tier.LOST_PEER, lost) if lost else None


RULE = EndingRule(
    "fabric-error",
    '"Got completion from peer", "OFI poll failed"',
    "the rank on the host that all witnesses name",
    (_COMPLETION, _OTHER_ERROR, _PORT_ERROR, _ADDRESS),
    _blame,
    _LINES,
    next_step(
        "NCCL_DEBUG=INFO YOUR COMMAND    prints which host has which address and ranks",
        unless="named local other-library",
    ),
    is_problem=True,
)
