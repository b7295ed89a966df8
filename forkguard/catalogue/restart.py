"""A rank that joins its job twice."""

from __future__ import annotations

from forkguard.catalogue.terms import Line, Problem

_LINES = (
    Line("headline", "refused a child's start in its rank's name", "refused second-start in-child"),
    Line("headline", "refused a second start of this rank", "refused second-start"),
    Line("headline", "refused an exec that would break the job", "refused"),
    Line(
        "headline",
        "stopping a child that starts in its rank's name",
        "aborted second-start in-child",
    ),
    Line("headline", "stopping the job at a second start of this rank", "aborted second-start"),
    Line("headline", "stopping the job at an exec that would break it", "aborted"),
    Line("headline", "all ranks restarted together, which this launcher allows", "every-rank"),
    Line("headline", "this restart works only while the job is one process", "undecided alone"),
    Line("headline", "cannot tell whether the job survives this restart", "undecided"),
    Line("headline", "this child is joining the job in its rank's name", "second-start in-child"),
    Line("headline", "this rank is joining the job again after an exec", "second-start"),
    Line("headline", "this exec can hang or end the job"),
    Line(
        "why",
        "It works since all did the same. If one ever differs, the job hangs or fails.",
        "every-rank",
    ),
    Line("why", "With no other rank it does no harm. In a larger job it fails or hangs.", "alone"),
    Line("why", "Elastic Horovod may take the worker for lost, and start over.", "elastic"),
    Line(
        "why",
        "exec drops a rank's MPI state, and the launcher lets each rank start MPI once.",
        unless="in-child gloo readmits-all alone",
    ),
    Line(
        "why",
        "The child has the launcher's variables of pid {rank_pid}, which has joined as this rank.",
        "in-child",
    ),
    Line(
        "why",
        "This launcher takes a rank back only if all start again. Else the job hangs or fails.",
        "readmits-all",
        "every-rank",
    ),
    Line("why", "The rank joined the job at {joined_at}."),
    Line("why", "It has shut down since, but the same program will join again.", "after-shutdown"),
    Line(
        "fix",
        "exit instead, and restart the whole job by a loop around the launcher",
        unless="in-child",
    ),
    Line("fix", "or exec before hvd.init() and before importing mpi4py.MPI", unless="in-child"),
    Line(
        "fix",
        'move hvd.init() and the import of mpi4py.MPI under if __name__ == "__main__"',
        "in-child",
    ),
    Line(
        "fix",
        "give children MPI4PY_RC_INITIALIZE=0, or no PMI, PMIX or OMPI variables",
        "in-child",
        "gloo",
    ),
    Line("fix", "give children no HOROVOD variables", "in-child gloo"),
    Line(
        "no help",
        "hvd.shutdown() or MPI_Finalize before the exec: the second start still fails or hangs",
        unless="in-child undecided every-rank",
    ),
)

PROBLEM = "exec-after-mpi-init"
PROBLEMS = {PROBLEM: Problem("a rank restarted itself by exec after MPI_Init", _LINES)}
