"""The batch sampler: epochs, sides, loss weights and negatives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.building import CPU_RUNTIME, sample_step_batch
from wikikg_scale.distributed.world import World
from wikikg_scale.graph.triples import get_directed_relation
from wikikg_scale.kernels import cpu
from wikikg_scale.sampling.config import ResolvedSamplingConfig
from wikikg_scale.sampling.sampler import Sampler


class SingleStepSampler(Sampler):
    def sample_batch(self, step):
        return sample_step_batch(self, step)


def build_sampler(graph, seed=0, world=CPU_RUNTIME.world, **options):
    config = ResolvedSamplingConfig(
        **{"batch": 24, "group": 8, "negatives": 50, "sides": "mixed", "negative_classes": 1, "shared_by": "group"}
        | options
    )
    return SingleStepSampler(graph, config, seed, cpu, world, torch.float64)


def get_batch_triples(batch):
    query_entity, target, _ = batch.split_slots(batch.ids)
    relation, predicts_heads = batch.relation[:, None].expand_as(query_entity), (batch.side == 1)[:, None]
    columns = target.where(predicts_heads, query_entity), relation, query_entity.where(predicts_heads, target)
    return list(map(tuple, torch.stack(columns, -1)[query_entity >= 0].tolist()))


def get_training_triples(graph):
    return list(zip(*(x.tolist() for x in graph.triples("train")), strict=True))


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 2**63 - 1), st.integers(1, 700))
def test_shuffle_is_a_permutation(key, size):
    actual = cpu.permute_indices(torch.full((size,), key), torch.arange(size), torch.full((size,), size))
    assert sorted(actual.tolist()) == list(range(size))


@pytest.mark.parametrize("group", [1, 7, 500])
def test_each_epoch_has_every_triple_once_in_new_order(small_graph, group):
    sampler = build_sampler(small_graph, batch=group, group=group)
    group_count = sampler.epochs.groups_per_epoch
    epochs = []
    for first_step in (1, group_count + 1):
        batches = map(sampler.sample_batch, range(first_step, first_step + group_count))
        epochs.append([triple for batch in batches for triple in get_batch_triples(batch)])
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(get_training_triples(small_graph))
    assert epochs[0] != epochs[1]
    assert sum(int(sampler.sample_batch(step).triple_count) for step in range(1, group_count + 1)) == len(epochs[0])


def test_batch_depends_only_on_seed_and_step(small_graph):
    sequential = build_sampler(small_graph)
    batches = sequential.sample_batches(range(1, 1100)).ids
    assert torch.equal(build_sampler(small_graph).sample_batch(1099).ids, batches[-1])
    assert not torch.equal(build_sampler(small_graph, seed=1).sample_batch(1099).ids, batches[-1])


@pytest.mark.parametrize("world_size", [2, 5])
def test_ranks_partition_batch_and_weights_sum_to_one(small_graph, world_size):
    local_batches = [
        build_sampler(small_graph, world=World(torch.device("cpu"), r, world_size)).sample_batch(3)
        for r in range(world_size)
    ]
    assert sorted(x for local in local_batches for x in get_batch_triples(local)) == sorted(
        get_batch_triples(build_sampler(small_graph).sample_batch(3))
    )
    assert sum(float(local.weight.sum()) for local in local_batches) == pytest.approx(1)


def test_loss_weights_are_inverse_square_root_of_frequency(small_graph):
    batch, train = build_sampler(small_graph).sample_batch(1), get_training_triples(small_graph)
    counts = [sum((x[:2] == (h, r)) + (x[1:] == (r, t)) for x in train) for h, r, t in get_batch_triples(batch)]
    expected = 1 / np.sqrt(np.array(counts) + 8)
    np.testing.assert_allclose(batch.weight[batch.weight > 0], expected / expected.sum(), rtol=1e-6)


@pytest.mark.parametrize("sides", ["mixed", "alternate", "both"])
@pytest.mark.parametrize("head_share", [0, 0.25, 1])
def test_head_share_sets_loss_weight_of_head_prediction(small_graph, sides, head_share):
    sampler = build_sampler(small_graph, sides=sides, head_share=head_share)
    batches = [sampler.sample_batch(step) for step in range(1, 801)]
    actual = np.mean([float(x.weight[x.side == 1].sum()) for x in batches])
    assert actual == pytest.approx(head_share, abs=0.03 if 0 < head_share < 1 else 1e-12)


def test_alternate_sides_switches_side_each_step(small_graph):
    sampler = build_sampler(small_graph, sides="alternate")
    assert [sampler.sample_batch(step).side.unique().tolist() for step in range(1, 5)] == [[0], [1], [0], [1]]


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_negatives_are_independent_of_world_size_and_stored_on_own_rank(small_graph, world_size):
    def get_groups(rank, size):
        batch = build_sampler(
            small_graph, 0, World(torch.device("cpu"), rank, size), batch=80, negative_classes=6
        ).sample_batch(4)
        return [ids for ids in torch.cat(batch.split_slots(batch.ids), 1).tolist() if ids[0] >= 0]

    groups_by_rank = [get_groups(rank, world_size) for rank in range(world_size)]
    assert sorted(ids for local in groups_by_rank for ids in local) == sorted(get_groups(0, 1))
    assert max(map(len, groups_by_rank)) == -(-10 // world_size)
    owners = [{x % world_size for ids in local for x in ids[16:]} for local in groups_by_rank]
    assert (owners == [{rank} for rank in range(world_size)]) == (6 % world_size == 0)


def test_each_side_samples_every_negative_partition(small_graph):
    batches = build_sampler(small_graph, sides="both", negative_classes=4).sample_batches(range(1, 50))
    partitions = batches.ids[:, 2 * 6 * 8 :: 50] % 4
    assert [set(partitions[batches.side == side].tolist()) for side in (0, 1)] == [{0, 1, 2, 3}] * 2


def test_negatives_are_uniform(small_graph):
    sampler = build_sampler(small_graph)
    negatives = [batch.split_slots(batch.ids)[2] for batch in map(sampler.sample_batch, range(1, 400))]
    counts = torch.cat(negatives).flatten().bincount().double()
    assert len(counts) == small_graph.num_entities
    assert 60 < ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 150  # chi-squared, 100 degrees of freedom


@pytest.mark.parametrize("filter_known", [False, True])
def test_known_targets_are_filtered_from_negatives(small_graph, filter_known):
    sampler = build_sampler(small_graph, filter_known=filter_known, in_batch=True, anchors_as_negatives=True)
    batch, train = sampler.sample_batch(2), set(get_training_triples(small_graph))
    query_entity, target, negatives = batch.split_slots(batch.ids)
    scores = torch.zeros(*query_entity.shape, negatives.shape[1])
    cpu.mask_known_targets(scores, negatives, sampler.get_filtered_ids(batch))
    for g, q in (query_entity >= 0).nonzero().tolist():
        relation, side = divmod(int(get_directed_relation(batch.relation, batch.side)[g]), 2)
        triples = [(int(query_entity[g, q]), relation, x)[:: 1 - 2 * side] for x in negatives[g].tolist()]
        expected = [x in train for x in triples] if filter_known else (negatives[g] == target[g, q]).tolist()
        assert scores[g, q].isinf().tolist() == expected
        assert target[g, q] in negatives[g, :8] and query_entity[g, q] in negatives[g, 8:16]


@pytest.mark.parametrize("negatives", [8, 400])
def test_typed_negatives_are_distinct_relation_targets_and_other_negatives_are_unchanged(small_graph, negatives):
    train, typed_count = get_training_triples(small_graph), negatives // 2
    uniform, batch = (
        build_sampler(small_graph, negatives=negatives, typed=x, in_batch=True).sample_batch(5) for x in (0, 0.5)
    )
    assert not uniform.negative_log_weight.any() and not batch.negative_log_weight[:, :8].any()
    for edge_type, uniform_ids, typed_ids in zip(
        get_directed_relation(batch.relation, batch.side),
        *(x.split_slots(x.ids)[2] for x in (uniform, batch)),
        strict=True,
    ):
        targets = {x[2 - 2 * (edge_type % 2)] for x in train if x[1] == edge_type // 2}
        end = 8 + min(typed_count, len(targets))
        assert len(targets & set(typed_ids[8:end].tolist())) == end - 8
        assert torch.equal(typed_ids[:8], uniform_ids[:8]) and torch.equal(typed_ids[end:], uniform_ids[end:])


@pytest.mark.parametrize("negatives", [8, 400])
def test_importance_weights_make_typed_negatives_unbiased(small_graph, negatives):
    sampler = build_sampler(small_graph, batch=400_000 // negatives * 8, negatives=negatives, typed=0.75)
    batch = sampler.sample_batch(1)
    for edge_type in (0, 1):
        ids, log_weight = (
            x[get_directed_relation(batch.relation, batch.side) == edge_type].flatten()
            for x in (batch.split_slots(batch.ids)[2], batch.negative_log_weight)
        )
        weighted = ids.bincount(log_weight.exp(), small_graph.num_entities) * small_graph.num_entities / len(ids)
        unweighted = ids.bincount(minlength=small_graph.num_entities) * small_graph.num_entities / len(ids)
        targets = sorted({x[2 - 2 * edge_type] for x in get_training_triples(small_graph) if x[1] == 0})
        assert weighted.mean() == pytest.approx(1, abs=0.02)
        assert weighted[targets].mean() == pytest.approx(1, abs=0.02) and unweighted[targets].mean() > 1.04


def test_pool_limits_distinct_negatives_and_is_resampled_each_step(small_graph):
    pooled = build_sampler(small_graph, batch=80, negatives=5, pool=10)
    negatives = [batch.split_slots(batch.ids)[2] for batch in map(pooled.sample_batch, range(1, 101))]
    assert all(5 < len(x.unique()) <= 10 for x in negatives)
    assert len(torch.cat(negatives).unique()) == small_graph.num_entities
