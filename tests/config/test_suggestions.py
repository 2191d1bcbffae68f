"""An unknown option or setting is rejected, and the error names the intended one or none."""

import pytest

import wikikg_scale
from tests.using import run_command
from wikikg_scale import UserError
from wikikg_scale.config import suggestions
from wikikg_scale.config.settings import DEFAULTS
from wikikg_scale.config.suggestions import suggest_names


@pytest.mark.parametrize(
    ("unknown_name", "expected"),
    [
        ("lr", "optimiser.rate"),
        ("train.learning_rate", "optimiser.rate"),
        ("optimizer_kwargs.lr", "optimiser.rate"),
        ("learning_rat", "optimiser.rate"),
        ("optimizer", "optimiser.rule"),
        ("optimizer.schedule", "optimiser.schedule"),
        ("model.embedding_dim", "model.width"),
        ("hidden-dim", "model.width"),
        ("dimension", "model.width"),
        ("model.widht", "model.width"),
        ("modle.width", "model.width"),
        ("width", "model.width"),
        ("training_kwargs.batch_size", "sampling.batch"),
        ("num_epochs", "train.epochs"),
        ("epochs", "train.epochs"),
        ("max_step", "train.steps"),
        ("neg_sample_size", "sampling.negatives"),
        ("negative_sampler_kwargs.num_negs_per_pos", "sampling.negatives"),
        ("gamma", "loss.margin"),
        ("model.margin", "loss.margin"),
        ("dataset", "data"),
        ("output_dir", "out"),
        ("reranker", "evidence.enabled"),
        ("reranker.candidates", "evidence.candidates"),
        ("reranker.num_epochs", "evidence.epochs"),
    ],
)
def test_unknown_name_suggests_intended_setting(unknown_name, expected):
    assert suggest_names(unknown_name, DEFAULTS) == [expected]


@pytest.mark.parametrize(
    "unknown_name",
    ["momentum", "size", "type", "l1", "num_gpus", "batch_size_eval", "evaluation.batch_size", "reranker.lr", ""],
)
def test_name_without_counterpart_suggests_nothing(unknown_name):
    assert suggest_names(unknown_name, DEFAULTS) == []


def test_every_name_in_term_table_is_setting_or_option():
    assert suggestions._TERMS.keys() - DEFAULTS.keys() == {"k", "among", "among_file", "no_evidence"}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train --lr 0.1", "Unknown option --lr. Did you mean --optimiser.rate?"),
        (
            "train --lr -1 --model.embedding_dim=8",
            "rate?\nUnknown option --model.embedding_dim. Did you mean --model.width?",
        ),
        ("train --model TransE", "--model is a section, not a setting. Did you mean --model.score?"),
        ("train --optimizer adam", "Did you mean --optimiser.rule?"),
        ("train --init_from run", "Did you mean --init-from?"),
        ("train --momentum 0.9", "Unknown option --momentum. See wikikg-scale train --help."),
        ("evidence run --num_epochs 3", "Did you mean --evidence.epochs?"),
        ("predict run --top-k 3", "Did you mean --k?"),
        ("predict run --candidates a", "Did you mean --among?"),
        ("predict run --candidates-file a", "Did you mean --among-file?"),
        ("evaluate run --no-reranker", "Did you mean --no-evidence?"),
        ("predict run --lr 0.1", "See wikikg-scale predict --help."),
    ],
)
def test_unknown_flag_suggests_option_of_its_command(line, expected):
    result = run_command(*line.split())
    assert result.status == 2 and expected in result.err


def test_unknown_yaml_key_names_file_and_suggests_setting(tmp_path):
    (tmp_path / "c.yaml").write_text("optimizer: {lr: 0.1}\n")
    result = run_command("train", "--config", tmp_path / "c.yaml")
    assert result.status == 2 and "c.yaml: Unknown setting optimizer.lr. Did you mean optimiser.rate?" in result.err


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"learning_rate": 0.1}, "optimiser.rate"),
        ({"model_kwargs": {"embedding_dim": 8}}, "model.width"),
        ({"model": "TransE"}, "model.score"),
    ],
)
def test_unknown_keyword_suggests_setting(keywords, expected):
    with pytest.raises(UserError, match=f"Did you mean {expected}"):
        wikikg_scale.train("demo", **keywords)
