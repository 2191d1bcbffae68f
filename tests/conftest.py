"""Shared fixtures. Without a GPU, Triton kernels run in its interpreter and tests marked `gpu` are skipped."""

import os

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # xdist workers share cores; OpenMP reads this when torch is imported
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")


@pytest.fixture(scope="session")
def small_graph(tmp_path_factory):
    from tests import building

    return building.build_small_graph(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    """An empty cache directory for one test."""
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("WIKIKG_SCALE_CACHE", str(directory))
    return directory


@pytest.fixture(scope="session")
def isolated_cache(tmp_path_factory):
    """A session-wide temporary cache, so that the CLI and the API do not write to the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WIKIKG_SCALE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def demo_model(isolated_cache, tmp_path_factory):
    """The demo model, trained once per session. Tests must not modify its run directory."""
    import wikikg_scale

    run_directory = tmp_path_factory.mktemp("runs") / "demo"
    return wikikg_scale.train("demo", out=run_directory, model={"width": 64}, train={"steps": 600, "validations": 3})
