"""What `forkguard run` passes to a launcher, here a script that prints it.

test_launchers.py and test_slurm.py show what the real launchers do with these arguments.
"""

import json
from pathlib import Path

import pytest
from support import PACKAGE, PYTHON

OWN_LIBRARY = "libm.so.6"


def fake_launcher(sandbox, name):
    code = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    path = sandbox.write(f"bin/{name}", f"#!{PYTHON}\n{code}")
    path.chmod(0o755)
    return path


def given_to_srun(sandbox, *words, env=None):
    return json.loads(sandbox.guard(fake_launcher(sandbox, "srun"), *words, env=env).stdout)


def test_srun_is_left_alone_when_it_forwards_everything(sandbox):
    words = ["-n", "2", "--export=ALL,A=1", "echo", "--export=NONE"]
    arguments, environment = given_to_srun(sandbox, *words)
    assert arguments == words
    assert not [name for name in environment if name.startswith("SLURM")]


def test_srun_gets_our_variables_in_its_list(sandbox):
    env = {"SLURM_EXPORT_ENV": "NONE", "LD_PRELOAD": OWN_LIBRARY}
    arguments, environment = given_to_srun(sandbox, "-p", "test", "--export", "A", "true", env=env)
    ours = {name for name in environment if name.startswith("FORKGUARD_")}
    assert set(arguments[3].split(",")) == {"A", "LD_PRELOAD", *ours}
    exported = dict(item.partition("=")[::2] for item in environment["SLURM_EXPORT_ENV"].split(","))
    assert set(exported) == {"LD_PRELOAD", *ours}
    assert Path(exported["LD_PRELOAD"]) == PACKAGE / "libforkguard.so"


@pytest.mark.parametrize(
    ("name", "link", "siblings", "added"),
    [
        ("mpirun", None, ["ompi_info"], "-x"),
        ("mpiexec", None, ["mpiexec.hydra"], "-genv"),
        ("mpirun", None, ["ompi_info", "mpiexec.hydra"], None),
        ("mpirun", None, [], None),
        ("orterun", "mpirun", ["mpiexec.hydra"], "-x"),
        ("mpiexec.hydra", "mpirun", ["ompi_info"], "-genv"),
        ("prte", "prterun", [], "-x"),
        ("prte", None, ["ompi_info"], None),
    ],
)
def test_an_mpi_is_recognised_by_its_installation(sandbox, name, link, siblings, added):
    program = fake_launcher(sandbox, name)
    for sibling in siblings:
        fake_launcher(sandbox, sibling)
    if link:
        program = program.with_name(link)
        program.symlink_to(name)
    arguments, _ = json.loads(sandbox.guard("nice", program, "-genvnone", "true").stdout)
    assert arguments[0] == (added or "-genvnone")
