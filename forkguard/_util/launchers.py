"""The launchers and batch schedulers that forkguard knows. To add one, add a row here.

ranks.py reads these tables. The build turns them into a C header (csrc/launchers_to_c.py), and
`forkguard bundle` into shell variables (launch/bundle.py).
"""

from __future__ import annotations

from typing import NamedTuple


class Launcher(NamedTuple):
    name: str  # As records show it.
    # The variables that hold a process's rank and the world size.
    rank: str = ""
    size: str = ""
    # A variable that differs between the launches of one run, such as a batch job's steps.
    launch_id: str = ""
    # Variables that together identify one job among all others. The first must be set.
    job_id: tuple[str, ...] = ()
    # Its executables, and its Python commands and modules.
    programs: tuple[str, ...] = ()
    scripts: tuple[str, ...] = ()
    # A file in the same directory as its programs, for when two launchers share a program name.
    installed_with: str = ""
    # The module in launch/adapters/, if the launcher may keep our variables from the ranks.
    adapter: str = ""


# When a process has the variables of several launchers, the earlier row wins.
LAUNCHERS = (
    Launcher(
        "open-mpi",
        rank="OMPI_COMM_WORLD_RANK",
        size="OMPI_COMM_WORLD_SIZE",
        launch_id="PMIX_NAMESPACE",
        job_id=("OMPI_MCA_orte_precondition_transports",),
        programs=("mpirun", "mpiexec", "orterun", "prterun"),
        installed_with="ompi_info",
        adapter="open_mpi",
    ),
    Launcher(
        "pmix",
        rank="PMIX_RANK",
        size="SLURM_STEP_NUM_TASKS",
        launch_id="PMIX_NAMESPACE",
        job_id=("PMIX_NAMESPACE",),
        programs=("prte",),
    ),
    Launcher(
        "pmi",
        rank="PMI_RANK",
        size="PMI_SIZE",
        launch_id="PMI_JOBID",
        job_id=("I_MPI_HYDRA_UUID",),
        programs=("mpirun", "mpiexec", "mpiexec.hydra"),
        installed_with="mpiexec.hydra",
        adapter="hydra",
    ),
    Launcher(
        "horovod",
        rank="HOROVOD_RANK",
        size="HOROVOD_SIZE",
        launch_id="HOROVOD_GLOO_RENDEZVOUS_PORT",
        job_id=("HOROVOD_GLOO_RENDEZVOUS_PORT", "HOROVOD_GLOO_RENDEZVOUS_ADDR"),
        scripts=("horovodrun",),
        adapter="horovod",
    ),
    Launcher("flux", job_id=("FLUX_JOB_ID", "FLUX_JOB_ID_PATH")),  # It sets PMI_RANK.
    Launcher(
        "torch",
        rank="RANK",
        size="WORLD_SIZE",
        launch_id="MASTER_PORT",
        programs=("pdsh",),  # DeepSpeed reaches other hosts with it.
        scripts=("torchrun", "torch.distributed.run", "torch.distributed.launch", "deepspeed"),
    ),
    Launcher(  # Its local executor. Its other one uses srun.
        "submitit",
        rank="SUBMITIT_LOCAL_GLOBALID",
        size="SUBMITIT_LOCAL_NTASKS",
        launch_id="SUBMITIT_LOCAL_JOB_ID",
    ),
    Launcher(
        "slurm",
        rank="SLURM_PROCID",
        size="SLURM_NTASKS",
        launch_id="SLURM_STEP_ID",
        job_id=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
        programs=("srun",),
        adapter="slurm",
    ),
    Launcher("jsm", programs=("jsrun",)),
    Launcher("alps", programs=("aprun",)),
)

WITH_RANK = tuple(launcher for launcher in LAUNCHERS if launcher.rank)

# A run in which one of these programs ran is expected to have ranks.
LAUNCHER_PROGRAMS = frozenset(name for launcher in WITH_RANK for name in launcher.programs)

# Ray's workers have no rank. This variable holds the pid of their parent, the raylet.
RAYLET = "RAY_RAYLET_PID"

# For a job without a job_id. The next job may have the same values.
RENDEZVOUS_ID = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")

# The shim rewrites FORKGUARD_LINEAGE in place, so the value starts at its full length: one field
# for each rank variable, and two more. See csrc/base/rank.c.
LINEAGE_FIELD_WIDTH = 8
EMPTY_LINEAGE = "0" * LINEAGE_FIELD_WIDTH * (len(WITH_RANK) + 2)

# The variable that is set in a scheduler's jobs, and the variables that make up the job's id.
# A scheduler that can run inside another's job comes before it.
SCHEDULERS = {
    "FORKGUARD_JOB": ("FORKGUARD_JOB",),  # for Kubernetes, or a scheduler that is not listed
    "FLUX_ENCLOSING_ID": ("FLUX_ENCLOSING_ID",),
    "SLURM_JOB_ID": ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
    "PBS_JOBID": ("PBS_JOBID",),
    "LSB_JOBID": ("LSB_JOBID", "LSB_JOBINDEX"),
    "SGE_TASK_ID": ("JOB_ID", "SGE_TASK_ID"),
    "COBALT_JOBID": ("COBALT_JOBID",),
    "OAR_JOB_ID": ("OAR_JOB_ID",),
    "PJM_JOBID": ("PJM_JOBID",),
    "AWS_BATCH_JOB_ID": ("AWS_BATCH_JOB_ID",),
    "_CONDOR_JOB_AD": ("_CONDOR_JOB_AD",),
}
