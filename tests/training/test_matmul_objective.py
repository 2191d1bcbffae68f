"""A batch that shares its negatives, against autograd on the scores' formulas."""

import pytest
import torch
from torch.testing import assert_close

from tests.building import build_small_config, build_small_train_step, sample_step_batch
from tests.gpu.cases import ATTENTION_CASE, BATCH_SHARING, train_and_snapshot
from wikikg_scale.encoders.encoder import Request
from wikikg_scale.errors import UserError
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.losses import LOSSES, LossSettings
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.scores.score import Score, translation_between
from wikikg_scale.training import matmul_objective

SETTINGS = BATCH_SHARING | {"sampling.batch": 21, "sampling.negatives": 32, "loss.n3": 0.3, "loss.l2": 0.02}
TRANSLATED_DOT = Score(
    ["translation"],
    Form(Operator.IDENTITY, Operator.IDENTITY, Metric.DOT),
    lambda translation: translation_between(0 * translation, translation, 0 * translation),
    lambda head, translation, tail: ((head + translation) * tail).sum(-1),
)
CASES = {
    "distmult": {"model.score": "distmult", "sampling.sides": "both", "sampling.head_share": 0.3},
    "complex": {"sampling.typed": 0.5},
    "complex-inverse-unfiltered": {"model.inverse": True, "sampling.filter_known": False},
    "quate": {"model.score": "quate", "loss.n3": 0.0, "loss.l2": 0.0},
    "offset": {"model.score": "translated-dot", "model.inverse": True},
    "one-vs-all": {"sampling.negatives": 10**6},
    "attention": ATTENTION_CASE,
    **{loss: {"loss.kind": loss, "sampling.typed": 0.5} for loss in LOSSES if loss != "softmax"},
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setitem(matmul_objective.MAX_CHUNK_ELEMENTS, "cpu", 1)
    monkeypatch.setattr(matmul_objective, "MIN_CHUNK_QUERIES", 8)


def compute_expected_losses(graph, config, batch, slots, relations):
    """Compute each query's loss in turn, from the slots' embeddings [S, d] and the queries' relations [G, parts, d]."""
    score, sampling = SCORES[config.model.score], config.sampling
    known_triples = set(zip(*(x.tolist() for x in graph.triples("train")), strict=True))
    query_ids, target_ids, (negative_ids,) = (x.tolist() for x in batch.split_slots(batch.ids))
    query_entities, targets, (negatives,) = batch.split_slots(slots)
    losses = []
    for i, (relation_id, side) in enumerate(zip(batch.relation.tolist(), batch.side.tolist(), strict=True)):
        relation = relations[i, side * config.model.inverse]
        entities = query_entities[i], torch.cat([targets[i], negatives])
        head, tail = entities[::-1] if side and not config.model.inverse else entities
        scores = score.formula(head, relation, tail)
        triples = [(query_ids[i][0], relation_id, x)[:: -1 if side else 1] for x in negative_ids]
        is_negative = torch.tensor(negative_ids) != target_ids[i][0]
        if sampling.filter_known:
            is_negative &= torch.tensor([x not in known_triples for x in triples])
        weight = batch.negative_log_weight[0].exp() * is_negative
        loss = LOSSES[config.loss.kind](scores[0], scores[1:], weight, LossSettings(3.0, 2.0))
        moduli = torch.stack([query_entities[i, 0], relation, targets[i, 0]]).view(3, score.component_count, -1)
        moduli = moduli.norm(dim=1)
        losses.append(loss + (config.loss.n3 * moduli**3 + config.loss.l2 * moduli**2).sum())
    return batch.weight * torch.stack(losses)[:, None]


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_match_autograd(small_graph, monkeypatch, case):
    monkeypatch.setitem(SCORES, "translated-dot", TRANSLATED_DOT)
    settings = SETTINGS | CASES[case]
    train_step = build_small_train_step(small_graph, settings)
    model, batch = train_step.model, sample_step_batch(train_step.sampler, 2)
    plan = torch.utils._pytree.tree_map(lambda x: x[0], model.encoder.plan(batch.ids[None]))
    lookup = model.encoder(Request(batch.ids, 2, batch.triple_indices, plan))
    actual = train_step.objective(batch, train_step.sampler.get_filtered_ids(batch), lookup, model.relations.weights)

    leaves = [
        x.detach().requires_grad_() for x in (lookup.values[lookup.slot_rows], model.relations.weights[batch.relation])
    ]
    losses = compute_expected_losses(small_graph, build_small_config(small_graph, settings), batch, *leaves)
    assert_close(tuple(actual), (losses, *torch.autograd.grad(losses.sum(), leaves)), rtol=1e-9, atol=1e-12)


def test_bfloat16_products_keep_float32_weights_and_change_only_rounding(small_graph):
    settings = SETTINGS | {"runtime.dtype": "float32"}
    bfloat16, float32 = (
        train_and_snapshot(build_small_train_step(small_graph, settings | {"model.precision": x}), range(1, 4))
        for x in ("bfloat16", "full")
    )
    assert bfloat16["loss"] != float32["loss"] and bfloat16["loss"] == pytest.approx(float32["loss"], rel=1e-3)
    for name in ("relations.first", "table.second"):
        assert bfloat16[name].dtype == torch.float32
        assert torch.dist(bfloat16[name], float32[name]) < 0.01 * float32[name].norm()


def test_epoch_has_every_triple_once_in_unpadded_batches_of_mixed_relations(small_graph):
    triple_count = small_graph.triples("train").size
    sampler = build_small_train_step(small_graph, SETTINGS | {"sampling.batch": 20}).sampler
    batches = sampler.sample_batches(range(1, triple_count // 20 + 2))
    assert batches.triple_indices.flatten()[:triple_count].sort().values.tolist() == list(range(triple_count))
    assert batches.ids.shape[1] == 2 * 20 + 32 and batches.ids.min() >= 0
    assert all(len(relations.unique()) > 1 for relations in batches.relation)
    assert_close([x[6] for x in batches], list(sample_step_batch(sampler, 7)), rtol=0, atol=0)


def test_one_vs_all_has_every_entity_once(small_graph):
    settings = SETTINGS | {"sampling.negatives": 10**6, "sampling.typed": 0.5}
    batch = sample_step_batch(build_small_train_step(small_graph, settings).sampler, 3)
    assert sorted(batch.split_slots(batch.ids)[2][0].tolist()) == list(range(small_graph.num_entities))
    assert not batch.negative_log_weight.any()


@pytest.mark.parametrize("typed", [0.0, 0.5])
def test_weighted_negatives_estimate_uniform_distribution(small_graph, typed):
    step_count, entity_count = 4000, small_graph.num_entities
    sampler = build_small_train_step(small_graph, SETTINGS | {"sampling.typed": typed}).sampler
    batches = sampler.sample_batches(range(1, step_count + 1))
    negatives = batches.ids[:, -32:].flatten()
    mean_weight = negatives.bincount(batches.negative_log_weight.exp().flatten()) * entity_count / len(negatives)
    assert_close(mean_weight, torch.ones(entity_count, dtype=torch.float64), rtol=0, atol=0.15)
    assert (negatives.bincount()[0] > 3 * len(negatives) / entity_count) == bool(typed)  # entity 0 is a hub


@pytest.mark.parametrize(
    "conflict",
    [{"model.score": "transerr"}, {"model.score": "rescal"}, {"sampling.group": 4}, {"sampling.in_batch": True}],
    ids=str,
)
def test_conflicting_setting_is_rejected_with_working_advice(small_graph, conflict):
    with pytest.raises(UserError, match=f"{next(iter(conflict))}.*--sampling.shared_by group"):
        build_small_config(small_graph, SETTINGS | conflict)
    build_small_config(small_graph, SETTINGS | conflict | {"sampling.shared_by": "group"})
