import shutil

import pytest

from tests.faults.runs import train_to_completion, train_without_finalising


@pytest.fixture(scope="package")
def reference_run(isolated_cache, tmp_path_factory):
    """An uninterrupted run."""
    run = tmp_path_factory.mktemp("reference") / "run"
    train_to_completion(run)
    return run


@pytest.fixture
def run(isolated_cache, tmp_path):
    """The path for a new run directory. It contains a space, to test quoting."""
    return tmp_path / "my run"


@pytest.fixture
def finished_run(reference_run, run):
    """A copy of the reference run that a test may corrupt."""
    return shutil.copytree(reference_run, run)


@pytest.fixture(scope="package")
def _unfinalised_template(isolated_cache, tmp_path_factory):
    run = tmp_path_factory.mktemp("unfinalised") / "run"
    train_without_finalising(run)
    return run


@pytest.fixture
def unfinalised_run(_unfinalised_template, run):
    """A copy of a run that has taken all its steps, but has no results and still has its halfway checkpoint."""
    return shutil.copytree(_unfinalised_template, run)
