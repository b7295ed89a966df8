"""A rank that joins its job twice."""

from forkguard.catalogue.terms import Problem, fix, headline, no_help, why

_LINES = (
    headline(
        "refused to let a child process join the job with its parent's rank",
        "refused second-start in-child",
    ),
    headline("refused a second start of this rank", "refused second-start"),
    headline("refused an exec that would break the job", "refused"),
    headline(
        "stopping a child process that joins the job with its parent's rank",
        "aborted second-start in-child",
    ),
    headline("stopping the job at a second start of this rank", "aborted second-start"),
    headline("stopping the job at an exec that would break it", "aborted"),
    headline("all ranks restarted together, which this launcher allows", "every-rank"),
    headline("this restart works only while the job is one process", "undecided alone"),
    headline("cannot tell whether the job survives this restart", "undecided"),
    headline("a child process is joining the job with its parent's rank", "second-start in-child"),
    headline("this rank is joining the job again after an exec", "second-start"),
    headline("this exec can hang or end the job"),
    why(
        "It worked because every rank restarted. If one ever does not, the job hangs or fails.",
        "every-rank",
    ),
    why("With one rank this is harmless. With more, the job fails or hangs.", "alone"),
    why("Elastic Horovod may treat the worker as lost, and start over.", "elastic"),
    why(
        "exec drops a rank's MPI state, and the launcher lets each rank start MPI once.",
        unless="in-child gloo readmits-all alone",
    ),
    why(
        "The child inherited the launcher's variables from pid {rank_pid}, which is this rank.",
        "in-child",
    ),
    why(
        "This launcher allows a restart only if all ranks restart. If not, the job hangs or fails.",
        "readmits-all",
        "every-rank",
    ),
    why("The rank joined the job at {joined_at}."),
    why(
        "It has shut down since, but the exec runs the same program, which will join again.",
        "after-shutdown",
    ),
    fix("exit instead, and restart the whole job by a loop around the launcher", unless="in-child"),
    fix("or exec before hvd.init() and before importing mpi4py.MPI", unless="in-child"),
    fix('move hvd.init() and the import of mpi4py.MPI under if __name__ == "__main__"', "in-child"),
    fix(
        "give children MPI4PY_RC_INITIALIZE=0, or no PMI, PMIX or OMPI variables",
        "in-child",
        "gloo",
    ),
    fix("give children no HOROVOD variables", "in-child gloo"),
    no_help(
        "hvd.shutdown() or MPI_Finalize before the exec: the second start still fails or hangs",
        unless="in-child undecided every-rank",
    ),
)

PROBLEM = "exec-after-mpi-init"
PROBLEMS = {
    PROBLEM: Problem(
        "a rank restarted itself by exec after MPI_Init",
        "a hang, or a failed `MPI_Init`, after the script restarts itself",
        "A rank can [join its job only once](../forks.md#restarts). No library reports the exec, "
        "so `explain` needs forkguard's message, or a line of the job's about the restart.",
        _LINES,
    ),
}
