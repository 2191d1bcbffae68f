"""Small graphs and models for tests, built with the same code as a real run."""

import numpy as np
import torch

from wikikg_scale.config.defaults import resolve_defaults
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.prepare import prepare
from wikikg_scale.distributed.world import World
from wikikg_scale.kernels import cpu
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.model_builder import build_train_step
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.sampling.sampler import Batch
from wikikg_scale.training.schedule import LearningRateSchedule

CPU_RUNTIME = Runtime(World(torch.device("cpu")), cpu)
SMALL_SETTINGS = {
    "model.width": 12,
    "model.initial": 0.3,
    "sampling.batch": 20,
    "sampling.group": 4,
    "sampling.negatives": 5,
    "sampling.sides": "mixed",
    "loss.margin": 3.0,
    "loss.temperature": 2.0,
    "loss.penalty": 0.0,
    "optimiser.rate": 5e-3,
    "train.steps": 20,
    "runtime.dtype": "float64",
    "attention.k": 3,
    "attention.layers": 2,
}


def build_small_graph(cache, num_entities=101, num_relations=5, num_train_triples=400):
    """Prepare a random graph with one hub and one entity unseen in training.

    The default entity count is prime, so that no world size divides it.
    """
    rng = np.random.default_rng(0)
    rows = rng.integers([num_entities - 1, num_relations, num_entities - 1], size=(num_train_triples + 60, 3))
    rows[: num_entities - 1, 0] = np.arange(num_entities - 1)
    rows[::7, 2] = 0
    rows[-1, 0] = num_entities - 1
    labels = np.char.add(np.array(["e", "r", "e"]), rows.astype(str))
    splits = {"train": labels[:num_train_triples], "valid": labels[num_train_triples:-30], "test": labels[-30:]}
    return prepare(splits, PrepareConfig(cache=str(cache)))


def build_resolved_config(graph, settings):
    return resolve_defaults(load_settings(settings=settings), graph)


def build_small_config(graph, settings=None):
    return build_resolved_config(graph, SMALL_SETTINGS | (settings or {}))


def build_test_train_step(config, graph, runtime=CPU_RUNTIME):
    return build_train_step(config, graph, LearningRateSchedule(config.optimiser, [(0, config.train.steps)]), runtime)


def build_small_train_step(graph, settings=None, runtime=CPU_RUNTIME):
    return build_test_train_step(build_small_config(graph, settings), graph, runtime)


def build_test_scorer(train_step):
    model = train_step.model
    return EmbeddingScorer(
        model.score_backend,
        model.relations.weights,
        model.encoder.vectors(),
        train_step.objective.kernels,
        train_step.world,
    )


def get_all_embeddings(encoder):
    return torch.cat([block.rows for block in encoder.vectors().iter_blocks()])


def sample_step_batch(sampler, step):
    return Batch(*(field[0] for field in sampler.sample_batches(range(step, step + 1))))
