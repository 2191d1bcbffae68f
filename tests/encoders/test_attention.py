"""The attention encoder, against its equations and against finite differences."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tests import building
from tests.building import build_small_train_step, get_all_embeddings
from wikikg_scale.encoders.attention import encoder as encoder_module
from wikikg_scale.encoders.attention.features import load_features
from wikikg_scale.encoders.attention.memory import estimate_neighbourhood_size
from wikikg_scale.encoders.config import AttentionConfig
from wikikg_scale.encoders.encoder import ExtendedGraph, Request
from wikikg_scale.kernels import cpu
from wikikg_scale.kernels.neighbourhoods import RaggedLayout
from wikikg_scale.machine.memory import StepSizes

NO_TRIPLES = torch.empty(0, dtype=torch.int64)
ATTENTION_PARAMETERS = {
    "self_attention": ["relation_attention.query", "relation_attention.key"],
    "attention_pooling": ["pooling.attention"],
    "fusion_attention": ["fusion.query", "fusion.key"],
    "edge_attention": ["layers.0.attention", "layers.1.attention"],
}
"""The parameters that each attention switch adds."""


def build_attention_encoder(graph, **options):
    """Build an attention encoder with these `attention` settings, and by default without neighbour sampling."""
    settings = {f"attention.{key}": value for key, value in {"neighbours": None, **options}.items()}
    return build_small_train_step(graph, {"model.encoder": "attention", **settings}).model.encoder


def encode_ids(encoder, ids, step=1, triple_indices=NO_TRIPLES):
    lookup = encoder(Request(torch.as_tensor(ids), step, triple_indices, ()))
    return lookup.values[lookup.slot_rows]


def get_degree_bias(encoder, degree):
    return encoder.pooling.degree_bias[int(np.ceil(2 * np.log1p(degree)))]


@pytest.mark.parametrize("switch", ATTENTION_PARAMETERS)
def test_each_attention_changes_output_and_receives_gradient(small_graph, switch):
    enabled, disabled = build_attention_encoder(small_graph), build_attention_encoder(small_graph, **{switch: False})
    assert set(enabled.state_dict()) - set(disabled.state_dict()) == set(ATTENTION_PARAMETERS[switch])
    assert torch.dist(get_all_embeddings(enabled), get_all_embeddings(disabled), torch.inf) > 1e-4
    encode_ids(enabled, np.arange(30)).square().sum().backward()
    assert all(enabled.get_parameter(name).grad.abs().max() > 1e-4 for name in ATTENTION_PARAMETERS[switch])


def test_checkpoint_keys_match_released_format(small_graph):
    encoder = build_attention_encoder(small_graph, similar_by="edges", feed_forward=7)
    names_by_prefix = {
        "": "relations",
        "connection.": "tokens value query key",
        "pooling.": "output bias attention gates",
        "fusion.": "value query key",
        "layers.0.": "own neighbour relation next_relation gates attention",
        "layers.1.": "own neighbour relation gates attention",
        "feed_forward.": "inner outer",
    }
    expected = [f"encoder.{prefix}{name}" for prefix, names in names_by_prefix.items() for name in names.split()]
    assert list(encoder.get_checkpoint_parameters()) == expected


@pytest.mark.parametrize("similar_by", ["features", "graph", "edges"])
@pytest.mark.parametrize("layers", [0, 1, 3])
def test_unsampled_batches_equal_full_graph_inference_at_any_chunk_size(small_graph, similar_by, layers, monkeypatch):
    encoder = build_attention_encoder(
        small_graph, similar_by=similar_by, layers=layers, fingerprint=0.1, relu=True, feed_forward=7
    )
    expected = get_all_embeddings(encoder)
    for ids in ([7], [100, 3, 3, 0], np.arange(101)):
        assert_close(encode_ids(encoder, ids), expected[ids], rtol=0, atol=1e-12)
    monkeypatch.setattr(encoder_module, "MAX_CHUNK_COST", 40)
    assert_close(get_all_embeddings(encoder), expected, rtol=0, atol=1e-12)


def test_batch_does_not_compute_logits_for_all_token_pairs(tmp_path):
    graph = building.build_small_graph(tmp_path, num_relations=300, num_train_triples=1500)
    encoder = build_attention_encoder(graph, layers=0)
    with FlopCounterMode(display=False) as counter:
        actual = encode_ids(encoder, [40, 41, 42])
    assert counter.get_total_flops() < 2 * 3 * (2 * graph.num_relations) ** 2 / 4
    assert_close(actual, get_all_embeddings(encoder)[40:43], rtol=0, atol=1e-12)


def test_sampling_and_dropout_depend_on_step_and_entity_but_not_on_batch(small_graph):
    encoder = build_attention_encoder(small_graph, neighbours=2, dropout=0.3)
    assert_close(encode_ids(encoder, [5], step=4), encode_ids(encoder, [9, 5, 0], step=4)[1:2], rtol=0, atol=1e-12)
    assert not torch.allclose(encode_ids(encoder, [5], step=4), encode_ids(encoder, [5], step=5))
    assert torch.equal(get_all_embeddings(encoder), get_all_embeddings(build_attention_encoder(small_graph)))


def test_fresh_fingerprints_vary_by_step_and_are_fixed_at_inference(small_graph):
    fixed, fresh = (build_attention_encoder(small_graph, fingerprint=0.1, fresh_fingerprints=x) for x in (False, True))
    assert torch.equal(encode_ids(fixed, [5], step=1), encode_ids(fixed, [5], step=2))
    assert not torch.allclose(encode_ids(fresh, [5], step=1), encode_ids(fresh, [5], step=2))
    assert torch.equal(get_all_embeddings(fresh), get_all_embeddings(fresh))


def test_log_counts_weights_tokens_by_log_of_count(small_graph):
    encoder = build_attention_encoder(small_graph, layers=0, log_counts=True, self_attention=False)
    entity = int(encoder.neighbourhood_sampler.profiles.reserved_row.argmin())
    counts = encoder.neighbourhood_sampler.get_full_block(torch.tensor([entity]))[0].directed_relation.bincount()
    terms = encoder.neighbourhood_sampler.get_full_inputs(torch.tensor([entity])).terms
    assert_close(encoder.relation_attention(terms), counts[counts > 0].double().log1p())


def test_input_embeddings_match_equations_1_to_3(small_graph):
    encoder = build_attention_encoder(small_graph, layers=0)
    attention, pooling, fusion = encoder.relation_attention, encoder.pooling, encoder.fusion
    profiles = encoder.neighbourhood_sampler.profiles
    table, eye, train = encoder.table.state.weights, torch.eye(12), small_graph.triples("train")
    for entity, actual in enumerate(get_all_embeddings(encoder)[:-1]):
        if profiles.reserved_row[entity] >= 0:
            assert torch.equal(actual, table[profiles.reserved_row[entity]])
            continue
        edge_types = np.append(2 * train.relation[train.head == entity], 2 * train.relation[train.tail == entity] + 1)
        x = attention.token_embeddings[torch.from_numpy(edge_types).long()]  # one token per edge; repeats are counts
        logits = (x @ attention.query) @ (x @ attention.key).T / 3**0.5
        h_cf = (logits.softmax(1) @ x @ (eye + attention.value)).mean(0)
        x = table[profiles.similar_rows[entity].long()]
        logits = x @ pooling.attention[:, 0] + profiles.similarity[entity]
        h_sf = logits.softmax(0) @ x @ (eye + pooling.output) + get_degree_bias(encoder, len(edge_types))
        x = torch.stack([h_sf, h_cf])
        logits = (x @ fusion.key) @ (h_cf @ fusion.query) / 3**0.5
        assert_close(actual, logits.softmax(0) @ x @ (eye + fusion.value))


@pytest.mark.parametrize(
    "options", [{"similar_by": "graph", "dropout": 0.3}, {"similar_by": "edges", "feed_forward": 7}]
)
def test_gradients_match_finite_differences(small_graph, options):
    encoder = build_attention_encoder(small_graph, **options)
    torch.manual_seed(0)
    grad_output = torch.randn(20, 12, dtype=torch.float64)
    lookup = encoder(Request(torch.arange(20), 1, NO_TRIPLES, ()))
    (lookup.values * grad_output).sum().backward()
    table = encoder.table.state.weights
    gradients = [(x.detach(), x.grad) for x in encoder.parameters()]
    gradients.append((table, torch.zeros_like(table).index_add(0, lookup.rows.plan.slot_rows, lookup.rows.values.grad)))
    for weights, gradient in gradients:
        perturbation = torch.randn_like(weights) * 1e-6
        weights.add_(perturbation)
        output_plus = encode_ids(encoder, np.arange(20)).detach()
        weights.sub_(2 * perturbation)
        central_difference = ((output_plus - encode_ids(encoder, np.arange(20)).detach()) * grad_output).sum() / 2
        weights.add_(perturbation)
        assert_close((gradient * perturbation).sum(), central_difference, rtol=1e-5, atol=1e-13)


def test_hub_edges_are_sampled_uniformly_without_replacement(small_graph):
    edges, hub = (
        build_attention_encoder(small_graph).neighbourhood_sampler.edges,
        torch.tensor([small_graph.degree.argmax()]),
    )
    degree = int(small_graph.degree.max())
    full = cpu.sample_edges(edges, RaggedLayout(hub, torch.tensor([0, degree]), degree), 0, None)
    key_by_offset = {int(cpu.hash_counters(key, hub)) % degree: key for key in range(20 * degree)}
    blocks = [
        cpu.sample_edges(edges, RaggedLayout(hub, torch.tensor([0, 5]), 5), key, None) for key in key_by_offset.values()
    ]
    sampled_edges = torch.cat([block.source * 100 + block.directed_relation for block in blocks])
    assert degree > 50 and sorted(sampled_edges.tolist()) == sorted(
        (full.source * 100 + full.directed_relation).tolist() * 5
    )


def test_masked_triples_lose_edges_in_both_directions(small_graph):
    encoder, all_ids = build_attention_encoder(small_graph, hide=1.0, layers=1), torch.arange(small_graph.num_entities)
    block = encoder.neighbourhood_sampler.sample_neighbourhood(all_ids, 1, torch.tensor([3, 17, -1])).blocks[0]
    train = small_graph.triples("train").take(np.delete(np.arange(small_graph.triples("train").size), [3, 17]))
    expected = [x for h, r, t in zip(*train, strict=True) for x in ((h, 2 * r, t), (t, 2 * r + 1, h))]
    actual = torch.stack([torch.repeat_interleave(block.starts.diff()), block.directed_relation, block.source], 1)[
        block.source >= 0
    ]
    assert sorted(map(tuple, actual.tolist())) == sorted(expected)


def test_masked_triple_is_removed_from_relation_counts_and_similarities(small_graph):
    encoder, train = build_attention_encoder(small_graph, hide=1.0, layers=0), small_graph.triples("train")
    reserved_row = encoder.neighbourhood_sampler.profiles.reserved_row.numpy()
    index = int(np.flatnonzero((reserved_row[train.head] < 0) & (reserved_row[train.tail] >= 0))[0])
    head, relation, tail = (int(x[index]) for x in train)
    unmasked, masked = (
        encoder.neighbourhood_sampler.sample_neighbourhood(torch.tensor([head]), 1, x).inputs
        for x in (NO_TRIPLES, torch.tensor([index]))
    )
    counts = [torch.bincount(x.terms.token, x.terms.occurrences.double(), 10) for x in (unmasked, masked)]
    assert_close(counts[0] - counts[1], torch.eye(10).double()[2 * relation])
    lowered_rows = masked.table_rows[masked.terms.rows[masked.terms.similarity < unmasked.terms.similarity - 10]]
    assert lowered_rows.tolist() == [reserved_row[tail]]


def test_similar_by_features_selects_highest_cosine_similarity(small_graph):
    config, train = AttentionConfig(reserved=0.2, k=4, similar_by="features"), small_graph.triples("train")
    profiles = load_features(small_graph, config, 0).profiles
    counts = np.zeros((small_graph.num_entities, 2 * small_graph.num_relations))
    np.add.at(counts, (train.head, 2 * train.relation), 1)
    np.add.at(counts, (train.tail, 2 * train.relation + 1), 1)
    normalised, is_reserved = counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(1), profiles.reserved_row >= 0
    cosines = normalised @ normalised[is_reserved].T
    assert is_reserved.sum() == 20 and small_graph.degree[is_reserved].min() >= small_graph.degree[~is_reserved].max()
    np.testing.assert_allclose(profiles.similarity, -np.sort(-cosines)[:, :4], atol=1e-6)
    np.testing.assert_allclose(
        np.take_along_axis(cosines, profiles.similar_rows, 1), -np.sort(-cosines)[:, :4], atol=1e-6
    )
    random_rows = [
        load_features(small_graph, replace(config, reserve_by="random"), seed).profiles.reserved_row for seed in (0, 1)
    ]
    assert not np.array_equal(*random_rows) and all((small_graph.degree[x >= 0] > 0).all() for x in random_rows)


def test_similar_by_graph_weights_match_discounted_random_walks(small_graph):
    profiles = load_features(small_graph, AttentionConfig(reserved=0.1, k=10), 0).profiles
    train = small_graph.triples("train")
    transition = np.zeros((small_graph.num_entities,) * 2)
    np.add.at(transition, (np.append(train.head, train.tail), np.append(train.tail, train.head)), 1)
    transition /= transition.sum(1, keepdims=True).clip(1)
    visits = sum(0.5**hop * np.linalg.matrix_power(transition, hop + 1) for hop in range(4))
    expected = np.take_along_axis(visits[:, profiles.reserved_row >= 0], profiles.similar_rows, 1)
    np.testing.assert_allclose(np.exp(profiles.similarity), expected, atol=1e-5)


def test_similar_by_edges_pools_gated_reserved_neighbours_of_lowest_degree(small_graph):
    switches = dict.fromkeys(ATTENTION_PARAMETERS, False)
    encoder = build_attention_encoder(small_graph, similar_by="edges", layers=0, k=2, **switches)
    attention, pooling, fusion, store = (
        encoder.relation_attention,
        encoder.pooling,
        encoder.fusion,
        encoder.neighbourhood_sampler,
    )
    reserved_row, eye = store.profiles.reserved_row.long(), torch.eye(12)
    for entity, actual in enumerate(get_all_embeddings(encoder)[:-1]):
        if reserved_row[entity] < 0:
            edges = slice(*store.edges.starts[entity : entity + 2])
            neighbours, edge_types = store.edges.neighbour[edges].long(), store.edges.directed_relation[edges].long()
            by_degree = store.degree[neighbours].argsort(stable=True).tolist()
            selected = [i for i in by_degree if reserved_row[neighbours[i]] >= 0][:2]
            rows = encoder.table.state.weights[reserved_row[neighbours[selected]]]
            rows = rows @ (eye + pooling.output) @ (eye + fusion.value)
            pooled = (rows * pooling.gates[edge_types[selected]]).sum(0) / max(len(selected), 1)
            tokens = attention.token_embeddings[edge_types].mean(0) @ (eye + attention.value)
            tokens_and_bias = tokens + get_degree_bias(encoder, len(edge_types))
            assert_close(actual, (pooled + tokens_and_bias @ (eye + fusion.value)) / 2)


def test_similar_by_edges_masking_equals_deleting_the_triple(small_graph):
    encoder, train = (
        build_attention_encoder(small_graph, similar_by="edges", k=20, hide=1.0),
        small_graph.triples("train"),
    )
    is_reserved = encoder.neighbourhood_sampler.profiles.reserved_row.numpy() >= 0
    index = int(np.flatnonzero(~is_reserved[train.head] & is_reserved[train.tail])[0])
    reduced_graph = ExtendedGraph(train.take(np.delete(np.arange(train.size), index)), small_graph.num_entities)
    reduced = type(encoder)(small_graph, encoder.config, encoder.context, encoder.table.optimiser, reduced_graph)
    assert_close(encode_ids(encoder, np.arange(101), triple_indices=torch.tensor([index])), get_all_embeddings(reduced))


@pytest.mark.parametrize("layers", [0, 1])
def test_sampled_entity_count_matches_memory_estimate(tmp_path, layers):
    graph = building.build_small_graph(tmp_path, num_entities=3001, num_train_triples=9000)
    settings = {"model.encoder": "attention", "attention.layers": layers, "sampling.batch": 100}
    train_step = build_small_train_step(graph, settings)
    encoder, batch = train_step.model.encoder, building.sample_step_batch(train_step.sampler, 1)
    sizes = StepSizes(1, False, len(batch.ids), 12, 96, 100, train_step.sampler.config.negative_sample_count)
    entity_count = len(
        encoder.neighbourhood_sampler.sample_neighbourhood(batch.ids, 1, batch.triple_indices).inputs.entities
    )
    estimate = estimate_neighbourhood_size(graph, encoder.config, sizes)
    assert estimate.entity_counts[-1] == pytest.approx(entity_count, rel=0.25)
