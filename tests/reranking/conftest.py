import pytest

from tests.reranking.graphs import make_citizenship_graph, train_short_run


@pytest.fixture(scope="session")
def model(isolated_cache, tmp_path_factory):
    """A run on the citizenship graph, whose reranker improves the MRR. Tests must not modify its directory."""
    directory = tmp_path_factory.mktemp("citizenship")
    (directory / "names.tsv").write_text("id\tname\nborn_in\tplace of birth\n")
    return train_short_run(make_citizenship_graph(), directory / "run", **{"prepare.names": directory / "names.tsv"})
