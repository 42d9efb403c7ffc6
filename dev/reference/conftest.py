import shutil

import pytest


@pytest.fixture
def roomy_path(tmp_path):
    """pytest would keep these files, gigabytes a run."""
    yield tmp_path
    shutil.rmtree(tmp_path)
