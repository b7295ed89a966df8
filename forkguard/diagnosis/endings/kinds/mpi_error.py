"""An MPI call failed, or a rank called MPI_Abort."""

from __future__ import annotations

from forkguard.catalogue.terms import fix, headline, why
from forkguard.diagnosis.endings.evidence import Evidence
from forkguard.diagnosis.endings.model import RECORD_THE_DEATHS, Culprit, EndingRule, Tier
from forkguard.diagnosis.logs.matches import ranks_named
from forkguard.diagnosis.logs.signatures import RANK, Signature

_CALLERS_FAULT = "TRUNCATE|RANK|COUNT|TYPE|TAG|COMM|ROOT|OP|BUFFER|ARG|REQUEST|GROUP|DIMS|TOPOLOGY"
# Open MPI prints this for the rank, so the rank in the text goes before the label.
_REPORTED_BY = Signature("reported by process", rf"reported by process \[\d+,{RANK}\]")
_BAD_ARGUMENT = (
    Signature(
        "MPI_ERR_", rf"(?<!Exception:) (?P<detail>MPI_ERR_(?:{_CALLERS_FAULT})):", is_final=True
    ),
    Signature("MPI_ERR_", rf"Exception: (?P<detail>MPI_ERR_(?:{_CALLERS_FAULT})):"),  # mpi4py's
    Signature(
        "Fatal error in ",
        rf"""(?:\(rank {RANK} in comm 0\):)? Fatal error in \w{{1,60}}:
        (?P<detail>Message truncated | Invalid (?:rank|count|datatype|tag|comm|root|buffer|arg))""",
        is_final=True,
    ),
)
_ABORT = Signature(
    "MPI_ABORT was invoked|called MPI_Abort",
    rf"""(?:MPI_ABORT was invoked on rank | called MPI_Abort\(MPI_COMM_WORLD,-?\d+\) - process)
    (?:{RANK} (?=in communicator MPI_COMM_WORLD|\D(?<!i)))?""",
    is_final=True,
)
# These also come from a peer's death.
_OTHER_ERROR = Signature(
    "Other MPI error|MPI_ERR_",
    r"Other MPI error | MPI_ERR_(?:OTHER|INTERN|UNKNOWN|IN_STATUS)",
    is_witness=True,
)

_LINES = (
    headline("{who} called MPI_Abort", "aborted"),
    headline("an MPI call of {who} failed: {error}", "named"),
    headline("an MPI call failed: {error}"),
    why("A message was longer than this rank's buffer: the two sides disagree.", "truncated"),
    why("MPI says this when a peer has died too, so its reporter is not blamed.", "other"),
    fix("compare this rank's count and type with the sender's or the root's", "truncated"),
    fix("check the arguments that this rank passes", unless="truncated aborted other"),
    fix("read what this rank printed before it", "aborted"),
    fix("look for an earlier crash or oom kill on the other hosts", "other"),
)


def _blame(evidence: Evidence) -> Culprit | None:
    if errors := evidence.standing(*_BAD_ARGUMENT):
        reporters = evidence.current(_REPORTED_BY)
        named = ranks_named((*errors, *reporters))
        is_truncated = "trunc" in errors[0].detail.lower()
        is_clear = not evidence.standing(_OTHER_ERROR)  # Or else a reporter may be a witness.
        error = errors[0].detail.replace("Message", "message ").replace("Invalid", "invalid ")
        return Culprit(
            Tier.ORIGIN,
            [*reporters[:1], *errors],
            (named or evidence.owners(errors)) if is_clear else (),
            ["truncated"] * is_truncated,
            {"error": error},
            evidence.place_of(errors),
        )
    aborts = evidence.standing(_ABORT)[:1]
    ranks = ranks_named(aborts)
    if aborts and not (ranks & evidence.witnesses or evidence.has_unnamed_witness):
        return Culprit(Tier.DEATH, aborts, ranks, ["aborted"])
    others = evidence.standing(_OTHER_ERROR)
    values = {"error": "an internal or network error"}
    return Culprit(Tier.UNEXPLAINED, others, (), ["other"], values) if others else None


RULE = EndingRule(
    "mpi-error",
    '"MPI_ERR_TRUNCATE", "MPI_ABORT was invoked"',
    "the caller, if its arguments are at fault",
    (_REPORTED_BY, *_BAD_ARGUMENT, _ABORT, _OTHER_ERROR),
    _blame,
    _LINES,
    RECORD_THE_DEATHS,
)
