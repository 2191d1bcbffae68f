"""A synthetic gene graph, in which a gene's family determines its chromosome and its diseases."""

from typing import NamedTuple

import numpy as np
import pytest

import wikikg_scale


class GeneGraph(NamedTuple):
    stored: list
    missing: set  # the `on_chromosome` triples that are in no split
    errors: set


@pytest.fixture(scope="session")
def genes():
    rng = np.random.default_rng(0)
    stored, missing, errors = [], set(), set()
    for i in range(900):
        gene, family = f"gene{i}", i % 30
        stored.append((gene, "in_family", f"family{family}"))
        stored += [(gene, "linked_to", f"disease{4 * family + j}") for j in rng.permutation(4)[:3]]
        if i < 12:
            missing.add((gene, "on_chromosome", f"chr{family % 10}"))
        elif i < 17:
            errors.add((gene, "on_chromosome", f"chr{(family + 3) % 10}"))
        else:
            stored.append((gene, "on_chromosome", f"chr{family % 10}"))
    errors |= {(f"gene{i}", "linked_to", f"disease{(4 * i + 40) % 120}") for i in range(20, 25)}
    errors |= {("gene30", "on_chromosome", "chr5"), ("gene31", "linked_to", "chr1")}
    return GeneGraph(stored + sorted(errors), missing, errors)


@pytest.fixture(scope="session")
def gene_trainer(genes, isolated_cache, tmp_path_factory):
    def train(**settings):
        defaults = {"model.width": 16, "train.steps": 60, "train.validations": 1, "evidence.paths": 256}
        return wikikg_scale.train(genes.stored, out=tmp_path_factory.mktemp("run"), **defaults | settings)

    return train


@pytest.fixture(scope="session")
def model(gene_trainer):
    return gene_trainer()


@pytest.fixture(scope="session")
def task_model(gene_trainer, tmp_path_factory):
    """A run whose task is the tails of `linked_to`, among the first 100 diseases."""
    path = tmp_path_factory.mktemp("task") / "among.txt"
    path.write_text("\n".join(f"disease{i}" for i in range(100)))
    return gene_trainer(**{"prepare.hold_out": "linked_to", "evaluation.side": "tail", "evaluation.among_file": path})
