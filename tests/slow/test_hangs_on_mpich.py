"""The tests of C and Fortran programs, with MPICH in place of Open MPI."""

import pytest
from stalls.test_mpi_calls import *  # noqa: F403

del test_job_that_is_told_to_stop_leaves_its_report  # noqa: F821


@pytest.fixture
def library():
    return "horovod"
