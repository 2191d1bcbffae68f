"""The training step, against published objectives under `torch.optim.Adam`."""

import pytest
import torch
from torch.nn.functional import logsigmoid, pad
from torch.testing import assert_close

from tests.building import build_small_train_step, get_all_embeddings, sample_step_batch
from tests.scores.test_contract import FORMULAS, as_complex


def assert_matches_dense_adam(graph, settings, steps, compute_loss):
    """Compare query_losses step's loss, and the final weights, with those of autograd on `compute_loss`.

    It is called as `compute_loss(batch, entities, relations, query_entity, ids)`.
    `ids` [G, Q, 1 + C] holds query_losses query's target, followed by its negatives.
    """
    dense = {"optimiser.rule": "adam", "optimiser.schedule": "constant", "optimiser.epsilon": 1e-30}
    train_step = build_small_train_step(graph, settings | dense | {"sampling.filter_known": False})
    entities, relations = (
        x.detach().clone().requires_grad_()
        for x in (get_all_embeddings(train_step.model.encoder), train_step.model.relations.weights)
    )
    adam = torch.optim.Adam([entities, relations], 5e-3, eps=1e-30)
    for step in range(1, steps + 1):
        batch = sample_step_batch(train_step.sampler, step)
        query_entity, target, negatives = batch.split_slots(batch.ids)
        ids = torch.cat([target[..., None], negatives[:, None].expand(-1, target.shape[1], -1)], 2)
        loss = compute_loss(batch, entities, relations, query_entity, ids)
        adam.zero_grad()
        loss.backward()
        adam.step()
        train_step.step(step)
        assert train_step.pop_totals()[0] == pytest.approx(loss.item(), rel=1e-7)
    assert_close(
        (get_all_embeddings(train_step.model.encoder), train_step.model.relations.weights),
        (entities, relations),
        rtol=0,
        atol=1e-6,
    )


@pytest.mark.parametrize("group", [1, 4])
def test_transerr_step_matches_paper_loss_under_dense_adam(small_graph, group):
    def compute_loss(batch, entities, relations, query_entity, ids):
        query_rows, parts = entities[query_entity][:, :, None], relations[batch.relation][:, :, None, None].unbind(1)
        tails, heads = (
            FORMULAS["transerr"](query_rows, entities[ids], *parts),
            FORMULAS["transerr"](entities[ids], query_rows, *parts),
        )
        scores = 3 + heads.where(batch.side[:, None, None] == 1, tails)
        negative_weights = (
            (2 * scores[..., 1:]).masked_fill(ids[..., 1:] == ids[..., :1], -torch.inf).softmax(-1).detach()
        )
        return (
            -(
                batch.weight * (logsigmoid(scores[..., 0]) + (negative_weights * logsigmoid(-scores[..., 1:])).sum(-1))
            ).sum()
            / 2
        )

    assert_matches_dense_adam(small_graph, {"sampling.group": group}, 5, compute_loss)


def test_penalty_is_mean_squared_norm_of_all_rows(small_graph):
    sgd_like = {"optimiser.rule": "adam", "optimiser.epsilon": 1e6, "optimiser.rate": 1e6, "optimiser.beta1": 0.0}
    unpenalised, penalised = (build_small_train_step(small_graph, sgd_like | {"loss.penalty": x}) for x in (0.0, 0.4))
    initial_weights = unpenalised.model.relations.weights.detach().clone()
    unpenalised.step(1)
    penalised.step(1)
    gradient = 2 * 0.4 * initial_weights / (small_graph.num_entities + small_graph.num_relations)
    assert_close(
        unpenalised.model.relations.weights - penalised.model.relations.weights, gradient, rtol=1e-3, atol=1e-7
    )


@pytest.mark.parametrize("inverse", [False, True], ids=["no-inverse", "inverse"])
def test_complex_with_softmax_n3_and_l2_matches_published_objective(small_graph, inverse):
    loss = {"loss.kind": "softmax", "loss.temperature": 1, "loss.n3": 0.3, "loss.l2": 0.02}
    model = {"model.score": "complex", "model.inverse": inverse, "model.initial": 0.5}

    def compute_loss(batch, entities, relations, query_entity, ids):
        side = batch.side
        query_rows, scale = entities[query_entity][:, :, None], relations[batch.relation, side * inverse][:, None, None]
        tails, heads = (
            FORMULAS["complex"](query_rows, entities[ids], scale),
            FORMULAS["complex"](entities[ids], query_rows, scale),
        )
        scores = tails if inverse else heads.where(side[:, None, None] == 1, tails)
        scores = scores + pad(batch.negative_log_weight, (1, 0))[:, None]
        is_own_target = (ids == ids[..., :1]) & (torch.arange(ids.shape[2]) > 0)
        query_losses = -scores.masked_fill(is_own_target, -torch.inf).log_softmax(-1)[..., 0]
        for moduli in (as_complex(x).abs() for x in (entities[query_entity], scale[:, 0], entities[ids[..., 0]])):
            query_losses = query_losses + (0.3 * moduli**3 + 0.02 * moduli**2).sum(-1)
        return (batch.weight * query_losses).sum()

    assert_matches_dense_adam(small_graph, loss | model | {"sampling.typed": 0.5}, 3, compute_loss)
