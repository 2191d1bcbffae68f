import pytest

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare


@pytest.fixture(autouse=True)
def fresh_cache(cache):
    """Start every importer test with an empty cache."""


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    return prepare("demo", PrepareConfig(cache=str(tmp_path_factory.mktemp("demo-cache"))))
