"""Plan how a warm start learns its new triples: those that its initial weights were not trained on.

The run may be much shorter than one from scratch, and have a much lower learning rate, so that it keeps what the source
run learnt. The new triples are therefore oversampled, and the rows that they involve get a higher learning rate.
"""

import math
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.encoders.catalogue import find_encoder
from wikikg_scale.graph.labels import find_label_indices
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples, compute_degrees, isin_triples
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.resolution import LEARNING_RATE_FRACTION
from wikikg_scale.sampling.epochs import EpochStream, OversampledStream, count_groups_per_epoch
from wikikg_scale.storage.arrow import map_columns, write_columns
from wikikg_scale.storage.checksums import compute_file_checksum, read_json, verify_file, write_json
from wikikg_scale.storage.disk import wrap_write_errors, write_file_atomically
from wikikg_scale.storage.versions import read_format_version
from wikikg_scale.tables.optimiser import RowOptimiser
from wikikg_scale.training.step import TrainStep

FORMAT_VERSION = 1
PLAN_FILE = "fine_tuning.json"
NEW_TRIPLES_FILE = "new_triples.arrow"
STEP_FRACTION = 0.1
"""The steps of an update that adds few triples, as a fraction of the base schedule's."""
OVERSAMPLED_STEP_FRACTION = 0.4
"""Oversampling distorts the loss, which lowers the MRR of the old triples. The remaining steps restore it."""
MAX_OVERSAMPLED_FRACTION = 0.5
"""The other groups come from the whole training split, which prevents forgetting."""
MAX_SPEED_UP = 2.0
"""The highest learning rate of a new row, as a multiple of the base schedule's."""
MAX_LEARNING_RATE_GAIN = 25.0
"""Bounds the gain, so that a very low `optimiser.rate` still applies to every row."""


class BaseSchedule(NamedTuple):
    """The schedule that learns a graph from scratch. Each value is the maximum over a run and its ancestors."""

    steps: int
    learning_rate: float
    epochs: float  # up to the best checkpoint


@dataclass(frozen=True)
class FineTuningPlan:
    """It is stored when the run starts, so that resuming needs no source run. Field names are keys in PLAN_FILE.

    Attributes:
        base_schedule: That of the source run, with this run's steps and learning rate if the encoders differ.
        oversampled_steps: The number of initial steps that oversample the new triples.
        oversampled_fraction: The fraction of those steps' groups that are sampled from the new triples alone.
        learning_rate_gain: The learning-rate multiplier of an entity or relation that has only new triples.
        min_best_step: The first step whose weights may be selected as the best. It is 0 if no triple is new.
        new_indices: The ascending indices of the new triples in the split that the embedding is trained on.
    """

    base_schedule: BaseSchedule
    oversampled_steps: int
    oversampled_fraction: float
    learning_rate_gain: float
    min_best_step: int
    new_indices: np.ndarray

    def write(self, directory: RunDirectory) -> None:
        path = directory.path / NEW_TRIPLES_FILE
        with wrap_write_errors(path), write_file_atomically(path) as staging_path:
            write_columns(staging_path, {"index": self.new_indices})
        content = asdict(self) | {"base_schedule": self.base_schedule._asdict()}
        del content["new_indices"]
        write_json(
            directory.path / PLAN_FILE,
            {"version": FORMAT_VERSION, **content, "new_triples_checksum": compute_file_checksum(path)},
        )

    @classmethod
    def read(cls, directory: RunDirectory) -> "FineTuningPlan | None":
        """Return None for a run that is no warm start, or was started by release 0.3 or earlier."""
        plan_path, triples_path = directory.path / PLAN_FILE, directory.path / NEW_TRIPLES_FILE
        if not plan_path.exists():
            return None
        content = read_json(plan_path)
        read_format_version(content, plan_path, FORMAT_VERSION)
        verify_file(triples_path, content.pop("new_triples_checksum"))
        del content["version"]
        content["base_schedule"] = BaseSchedule(**content["base_schedule"])
        return cls(**content, new_indices=map_columns(triples_path)["index"])


def plan_fine_tuning(source_run: LoadedRun, config: ResolvedConfig, graph: Graph) -> FineTuningPlan:
    """Plan a run on `graph` that makes as many passes over its new triples as `source_run` made over its own."""
    train = graph.triples("train")
    new_indices = _find_new_triples(graph, source_run.training_graph)
    base_schedule = compute_base_schedule(source_run.directory, source_run.graph)
    if find_encoder(config.model.encoder) is not find_encoder(source_run.config.model.encoder):
        base_schedule = base_schedule._replace(steps=config.train.steps, learning_rate=config.optimiser.rate)
    if len(new_indices) == 0:
        return FineTuningPlan(base_schedule, 0, 0.0, 1.0, 0, new_indices)
    # The passes over the new triples if no group is oversampled, and if every group is.
    min_epochs, max_epochs = (
        _count_epochs(config, config.train.steps, triples) for triples in (train, train.take(new_indices))
    )
    fraction = (base_schedule.epochs - min_epochs) / (max_epochs - min_epochs) if max_epochs > min_epochs else 0
    # In a shorter run a row must move faster to get as far.
    speed_up = min(max(base_schedule.steps / config.train.steps, 1) ** 0.5, MAX_SPEED_UP)
    gain = speed_up * base_schedule.learning_rate / config.optimiser.rate
    return FineTuningPlan(
        base_schedule,
        math.ceil(OVERSAMPLED_STEP_FRACTION * config.train.steps),
        min(max(fraction / OVERSAMPLED_STEP_FRACTION, 0.0), MAX_OVERSAMPLED_FRACTION),
        min(max(gain, 1.0), MAX_LEARNING_RATE_GAIN),
        max(math.floor(config.train.steps * min(base_schedule.epochs / min_epochs, 1)), 1),
        new_indices,
    )


def _find_new_triples(graph: Graph, old_graph: Graph) -> np.ndarray:
    """Return the indices of the training triples of `graph` that are not training triples of `old_graph`."""
    entity_ids = (find_label_indices(graph.entity_labels, old_graph.entity_labels) + 1).astype(np.int32)
    relation_ids = (find_label_indices(graph.relation_labels, old_graph.relation_labels) + 1).astype(np.int32)
    head, relation, tail = graph.triples("train")
    old_triples = Triples(*(column + 1 for column in old_graph.triples("train")))  # id 0 is for new labels
    return np.flatnonzero(
        ~isin_triples(Triples(entity_ids[head], relation_ids[relation], entity_ids[tail]), old_triples)
    )


def compute_base_schedule(run: RunDirectory, graph: Graph) -> BaseSchedule:
    """Return the base schedule of `run`, whose graph is `graph`."""
    config = run.read_config()
    steps, learning_rate = config.train.steps, config.optimiser.rate
    best_step = (run.read_matching_results(config) or {}).get("best_step") or steps
    epochs = _count_epochs(config, best_step, graph.triples("train"))
    if plan := FineTuningPlan.read(run):
        return BaseSchedule._make(map(max, (steps, learning_rate, epochs), plan.base_schedule))
    if config.init_from:  # an earlier release stored no plan, so assume that the run is an update
        max_learning_rate = max(find_encoder(config.model.encoder).highest_rate, learning_rate)
        learning_rate = min(learning_rate / LEARNING_RATE_FRACTION, max_learning_rate)
        return BaseSchedule(round(steps / STEP_FRACTION), learning_rate, epochs / STEP_FRACTION)
    return BaseSchedule(steps, learning_rate, epochs)


def _count_epochs(config: ResolvedConfig, step_count: int, triples: Triples) -> float:
    return step_count * config.sampling.group_count / count_groups_per_epoch(triples, config.sampling.group)


def apply_fine_tuning_plan(plan: FineTuningPlan, train_step: TrainStep, graph: Graph) -> None:
    """Set the oversampling and the learning rate of each row, before the first step of `train_step`."""
    sampler = train_step.sampler
    if plan.oversampled_fraction:
        assert isinstance(sampler.epochs, EpochStream)
        end_position = plan.oversampled_steps * sampler.config.group_count
        sampler.epochs = OversampledStream(
            sampler.epochs, graph.triples("train"), plan.new_indices, plan.oversampled_fraction, end_position
        )
    if plan.learning_rate_gain > 1:
        _scale_learning_rates(plan, train_step, graph)


def _scale_learning_rates(plan: FineTuningPlan, train_step: TrainStep, graph: Graph) -> None:
    """Give each entity and relation a gain that rises linearly with the fraction of its triples that are new."""
    train = graph.triples("train")
    new_triples = train.take(plan.new_indices)
    entity_fractions = compute_degrees(new_triples, graph.num_entities) / np.maximum(graph.degree, 1)
    new_counts, counts = (np.diff(x.compute_relation_offsets(graph.num_relations)) for x in (new_triples, train))
    relation_fractions = new_counts / np.maximum(counts, 1)

    def scale_rows(optimiser: RowOptimiser, weights: torch.Tensor, new_fractions: np.ndarray) -> RowOptimiser:
        """`weights` has equally many consecutive rows for each element of `new_fractions`."""
        if not new_fractions.any():
            return optimiser
        gains = torch.from_numpy(1 + (plan.learning_rate_gain - 1) * new_fractions).to(weights)
        return replace(optimiser, row_gains=gains.repeat_interleave(len(weights) // len(gains)))

    encoder, relations, dense = train_step.model.encoder, train_step.model.relations, train_step.dense_optimiser
    table = encoder.table
    table.optimiser = scale_rows(table.optimiser, table.state.weights, entity_fractions[encoder.own_entities()])
    relations.optimiser = scale_rows(relations.optimiser, relations.state.weights, relation_fractions)
    for key, parameter in dense.parameters.items():
        if encoder.is_by_relation(parameter):
            dense.optimisers[key] = scale_rows(dense.optimisers[key], dense.states[key].weights, relation_fractions)
