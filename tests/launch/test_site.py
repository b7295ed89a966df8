"""A cluster that is set up as the manual says, with two users besides root."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import FORKGUARD, REPOSITORY, Sandbox, slurm
from support.stacks import cached

pytestmark = [pytest.mark.namespaces, pytest.mark.root]

USERS = {"alice": 61001, "bob": 61002}
# Our own Python may lie in root's home.
PREAMBLE = """
    PATH=$PWD/fg/bin:/usr/bin:/usr/sbin:/bin
    as() { u=$1; shift; (cd $u; HOME=$PWD XDG_STATE_HOME=$PWD \\
        setpriv --reuid $u --regid 61000 --clear-groups "$@"); }
    drain() { while [ "$(squeue -h | wc -l)" -gt "${1-0}" ]; do sleep 0.1; done; }
"""


class Site(Sandbox):
    def __init__(self, directory):
        super().__init__(directory)
        directory.chmod(0o755)
        subprocess.run([FORKGUARD, "bundle", directory / "fg"], check=True)
        example = (REPOSITORY / "examples/forkguard-task-prolog").read_text()
        self.prolog = self.write(
            "forkguard-task-prolog", example.replace("=/opt/forkguard", f"={directory}/fg")
        )
        self.prolog.chmod(0o755)
        self.out.mkdir()
        self.out.chmod(0o1777)
        for name, uid in USERS.items():
            (directory / name).mkdir()
            shutil.chown(directory / name, uid)

    def shell(self, settings, script, *stack):
        self.write("site.toml", settings)
        users = "".join(
            f"{n}:x:{uid}:61000::{self.directory}/{n}:/bin/sh\\n" for n, uid in USERS.items()
        )
        etc = self.in_mount_namespace(
            "mkdir -p layer; mount -t tmpfs none layer; mkdir layer/upper layer/work; "
            "mount -t overlay -o lowerdir=/etc,upperdir=layer/upper,workdir=layer/work none /etc; "
            f"cp site.toml /etc/forkguard.toml; printf '{users}' >>/etc/passwd"
        )
        return self.run(*etc, *stack, "bash", "-c", PREAMBLE + script, timeout=300)

    def cluster(self, settings, script):
        return self.shell(settings, script, *slurm(f"TaskProlog={self.prolog}"))

    def read(self, name):
        return json.loads((self.directory / name).read_text())


@pytest.fixture
def site():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        site = Site(Path(name))
        yield site
        site.close()


@pytest.mark.slurm
@pytest.mark.mpi
@pytest.mark.parametrize(
    ("out", "later_jobs"), [("%u/%j", 50), pytest.param("%u", 2, marks=pytest.mark.long)]
)
def test_two_users_jobs_are_found_after_later_ones(site, out, later_jobs):
    source = """
        #include <mpi.h>
        #include <unistd.h>
        int main(int count, char **words) {
            int rank;
            MPI_Init(&count, &words);
            MPI_Comm_rank(MPI_COMM_WORLD, &rank);
            if (count > 1 && rank == 1)
                pause();
            MPI_Barrier(MPI_COMM_WORLD);
            return MPI_Finalize();
        }
    """
    site.run("mpicc", "-g", site.write("train.c", source), "-o", "train")
    settings = f"""
        out = "{site.out}/{out}"
        stall-after = 3
        keep-days = 7
        on-finding = "cat >>~/told"
    """
    script = f"""
        export OMPI_MCA_btl=self,vader OMPI_MCA_mpi_yield_when_idle=1
        hung=$(as alice sbatch --parsable -n 2 --wrap 'srun --mpi=pmix ../train hang')
        healthy=$(as bob sbatch --parsable -n 2 --wrap 'srun --mpi=pmix ../train')
        until [ -s alice/told ]; do sleep 0.1; done
        drain 1
        as alice forkguard stacks --job $hung --format json >stacks.json
        forkguard runs --job $hung --format json >running.json
        scancel $hung
        for user in alice bob; do
            as $user sbatch --quiet --array 1-{later_jobs // 2}%2 -o /dev/null --wrap /bin/true
        done
        drain
        forkguard runs --format json >all.json
        as bob forkguard runs --format json >bob.json
        forkguard report --job $hung --format json >hung.json
        as bob forkguard report --job $healthy --format json >healthy.json
        as bob forkguard report --job $hung
    """
    result = site.cluster(settings, script)
    assert (result.returncode, "there is no run of the job" in result.stderr) == (2, True)
    assert site.read("stacks.json")["ranks"] == [0, 1]
    assert [run["ended"] for run in site.read("running.json")["runs"]] == ["running"]
    runs = site.read("all.json")["runs"]
    assert len(runs) == later_jobs + 2
    first = {run["user"]: (run["program"], run["ended"]) for run in runs[:2]}
    assert first == {"alice": ("train", "stall"), "bob": ("train", "succeeded")}
    assert {run["user"] for run in site.read("bob.json")["runs"]} == {"bob"}
    errors = {
        name: [
            (f["problem"], f["ranks"])
            for f in site.read(name)["findings"]
            if f["severity"] == "error"
        ]
        for name in ("hung.json", "healthy.json")
    }
    assert errors == {"hung.json": [("stall", [1])], "healthy.json": []}


@pytest.mark.slurm
@pytest.mark.parametrize(
    ("out", "cause"),
    [("$UNSET/%u", "$UNSET is not set"), ("/proc/absent/%u", "cannot keep records in")],
)
def test_a_bad_out_stops_no_job_and_loses_no_record(site, out, cause):
    script = """
        job=$(as alice sbatch --parsable -o log --wrap 'forkguard run python3 -c "print(7)"')
        drain; cat alice/log
        as alice forkguard report --job $job --format json >report.json
    """
    result = site.cluster(f'out = "{out}"', script)
    assert (cause in result.stdout, result.stdout.endswith("\n7\n")) == (True, True)
    assert site.read("report.json")["run"]["user"] == "alice"


def test_the_first_user_does_not_lock_out_the_rest_of_a_group(site):
    script = """
        chgrp 61000 records; chmod 2770 records
        for user in alice bob; do as $user forkguard run true; done
        forkguard runs --format json
    """
    result = site.shell(f'out = "{site.out}/new/%j/%u"', script)
    assert result.stderr == ""
    assert [run["user"] for run in json.loads(result.stdout)["runs"]] == list(USERS)


def test_root_follows_no_link_as_it_saves_a_summary(site):
    script = """
        as alice forkguard run -q true; echo kept >target
        run=$(ls records/alice | head -1)
        as alice ln -s $PWD/target ../records/alice/.summary-${run%%+*}
        forkguard runs >/dev/null; cat target; stat -c %U records/alice/.summary-*
    """
    assert site.shell(f'out = "{site.out}/%u"', script).stdout == "kept\nalice\n"


@pytest.mark.slurm
@pytest.mark.modules
@pytest.mark.parametrize("modules", ["lmod/lmod/lmod", "environment-modules"])
def test_a_module_file_makes_a_run_of_each_job_and_can_be_unloaded(site, modules):
    script = f"""
        . {cached(modules)}/init/bash; module use fg/modulefiles
        export LD_PRELOAD=libm.so.6 FORKGUARD_BASELINE=/absent.json
        module load forkguard
        echo ${{LD_PRELOAD/\\/*\\//}}
        for _ in 1 2; do sbatch --quiet -n 2 -o /dev/null --wrap 'srun python3 -c pass; exit'; done
        drain
        module unload forkguard
        unset FORKGUARD_BASELINE; env | grep -E '^(FORKGUARD|LD_PRELOAD=)'
        forkguard runs --format json >runs.json
    """
    result = site.shell(f'out = "{site.out}/%u"', script, *slurm())
    assert result.stdout == "libm.so.6:libforkguard.so\nLD_PRELOAD=libm.so.6\n"
    assert "/absent.json: cannot read the baseline" in result.stderr
    runs = [run for run in site.read("runs.json")["runs"] if run["jobs"]]
    assert [(len(run["jobs"]), run["ended"]) for run in runs] == [(1, "succeeded")] * 2
