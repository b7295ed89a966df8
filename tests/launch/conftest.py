import subprocess

import pytest
from support import FORKGUARD


@pytest.fixture(scope="session")
def shared_bundle(tmp_path_factory):
    """A bundle for the tests that do not change it."""
    directory = tmp_path_factory.mktemp("bundle")
    subprocess.run([FORKGUARD, "bundle", directory], check=True)
    return directory
