"""A shortened run of the recipe for the ogbl-wikikg2 leaderboard."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.building import build_small_graph
from tests.data.ogb_zip import write_ogb_zip
from tests.using import run_command
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.config.settings import settings_to_config
from wikikg_scale.encoders.attention.features import get_reserved_count

RECIPE = Path(__file__).parents[2] / "configs/wikikg2/best.yaml"
ENTITY_COUNT, RELATION_COUNT = 2_500_604, 535
MAX_RERANKER_PARAMETERS = 1_500_000
"""An upper bound that covers the reranker's rules. The whole reranker has 1.15M parameters on synthetic-wikikg2."""
SHORT_RUN_FLAGS = ["--train.steps", 3, "--train.validations", 1, "--sampling.batch", 128, "--runtime.device", "cpu"]
SHORT_RUN_FLAGS += ["--evidence.hold_back", 200, "--evidence.epochs", 1]


@pytest.mark.slow
def test_recipe_runs_from_ogb_zip_to_summary_and_fits_ten_million_parameters(tmp_path, cache):
    graph = build_small_graph(cache, num_train_triples=900)
    archive = write_ogb_zip(graph, tmp_path / "wikikg-v2.zip")
    runs = [tmp_path / f"seed-{seed}" for seed in range(2)]
    for seed, run in enumerate(runs):
        result = run_command(
            "train", "--config", RECIPE, "--data", archive, "--out", run, "--seed", seed, *SHORT_RUN_FLAGS
        )
        assert result.status == 0, result.err
    summary = json.loads(run_command("summarise", *runs, "--json").out)
    assert summary["caveats"] == [
        "The leaderboard requires 10 seeds, not 2.",
        f"wikikg-v2 is not an OGB dataset: none has {graph.triples('train').size} / 30 / 30 triples "
        "(train / valid / test).",
    ]
    assert all(0 < summary[key]["mean"] <= 1 and summary[key]["deviation"] > 0 for key in ("valid_mrr", "test_mrr"))
    assert summary["with_evidence"]["caveats"] == []

    config = settings_to_config(load_settings(RECIPE))
    row_count = get_reserved_count(
        SimpleNamespace(num_entities=ENTITY_COUNT, degree=np.ones(ENTITY_COUNT)), config.attention
    )
    # Two each for tokens, path gates, gates and the score function; one for the layer; one for the reranker.
    vectors_per_relation = 10
    assert (
        summary["parameters"]
        + (row_count + vectors_per_relation * RELATION_COUNT) * config.model.width
        + MAX_RERANKER_PARAMETERS
        < 10**7
    )
