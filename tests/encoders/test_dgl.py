"""DGL graphs as input and output, and DGL as an independent implementation of the layer. CI installs DGL."""

import os

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.encoders.test_attention import build_attention_encoder
from tests.using import get_labelled_triples, train_briefly

os.environ["DGLBACKEND"] = "pytorch"
dgl = __import__("dgl") if os.environ.get("CI") else pytest.importorskip("dgl")


def apply_layer_with_dgl(layer, embeddings, relation_embeddings, triples):
    """Compute Equations 4 to 7 with an explicit message for each edge."""
    head, relation, tail = (torch.tensor(x).long() for x in triples)
    graph = dgl.graph((torch.cat([tail, head]), torch.cat([head, tail])), num_nodes=len(embeddings))
    graph.ndata["h"] = embeddings
    graph.edata["r"], graph.edata["out"] = relation.repeat(2), (torch.arange(2 * len(head)) < len(head))[:, None]
    w_out, w_in = (
        torch.cat(x) for x in zip(layer.relation_weight.chunk(2, 1), layer.neighbour_weight.chunk(2), strict=True)
    )

    def compute_messages(edges):
        is_outgoing, h_r, h_dst, h_src = (
            edges.data["out"],
            relation_embeddings[edges.data["r"]],
            edges.dst["h"],
            edges.src["h"],
        )
        logit = (
            torch.cat([h_dst.where(is_outgoing, h_src), h_src.where(is_outgoing, h_dst), h_r], 1)
            @ layer.attention.T.flatten()
        )
        concatenated = torch.cat([h_r, h_src * layer.gates[2 * edges.data["r"] + ~is_outgoing[:, 0]]], 1)
        return {"m": 2 * torch.sigmoid(logit)[:, None] * (concatenated @ w_out).where(is_outgoing, concatenated @ w_in)}

    graph.update_all(compute_messages, dgl.function.mean("m", "m"))
    return torch.relu(graph.ndata["m"] + embeddings @ (torch.eye(embeddings.shape[1]) + layer.self_weight))


def test_edge_attention_layer_matches_dgl_message_passing(small_graph):
    encoder = build_attention_encoder(small_graph, relu=True)
    layer, num_entities = encoder.layers[0], small_graph.num_entities
    torch.manual_seed(0)
    embeddings, grad_output = (torch.randn(num_entities, 12, dtype=torch.float64, requires_grad=True) for _ in range(2))
    actual = layer(
        embeddings,
        encoder.relation_embeddings,
        encoder.neighbourhood_sampler.get_full_block(torch.arange(num_entities))[0],
        torch.float64,
    )
    expected = apply_layer_with_dgl(layer, embeddings, encoder.relation_embeddings, small_graph.triples("train"))
    assert_close(actual, expected, rtol=0, atol=1e-12)
    leaves = [
        embeddings,
        encoder.relation_embeddings,
        *(x for name, x in layer.named_parameters() if name != "next_relation_weight"),
    ]
    assert_close(*(torch.autograd.grad(x, leaves, grad_output) for x in (actual, expected)), rtol=0, atol=1e-11)


def test_graph_with_edge_types_trains_and_receives_embeddings(tmp_path):
    graph = dgl.graph(([4, 1, 2], [1, 2, 0]), num_nodes=5)
    graph.edata["etype"] = torch.tensor([7, 0, 7])
    model = train_briefly(graph, tmp_path / "run", prepare={"train_on_all": True})
    assert sorted(get_labelled_triples(model.graph, "train")) == [("1", "0", "2"), ("2", "7", "0"), ("4", "7", "1")]
    result = model.to_dgl(graph)
    assert result.ndata["trained"].tolist() == [True, True, True, False, True] and "embedding" not in graph.ndata
    np.testing.assert_array_equal(result.ndata["embedding"][[0, 1, 2, 4]], model.embed([0, 1, 2, 4]))
    training_graph = model.to_dgl()
    np.testing.assert_array_equal(training_graph.ndata["embedding"], model.embed(model.graph.entity_labels))
    assert_close(
        (*training_graph.edges(), training_graph.edata["etype"]),
        [torch.tensor(model.graph.triples("train")[i]).long() for i in (0, 2, 1)],
    )


def test_heterograph_nodes_with_same_id_and_different_types_stay_distinct(tmp_path):
    graph = dgl.heterograph({("drug", "treats", "illness"): ([0, 1], [0, 0]), ("drug", "blocks", "drug"): ([1], [0])})
    model = train_briefly(graph, tmp_path / "run", prepare={"train_on_all": True})
    assert ("drug/0", "treats", "illness/0") in get_labelled_triples(
        model.graph, "train"
    ) and model.graph.num_entities == 3
    np.testing.assert_array_equal(model.to_dgl(graph).nodes["illness"].data["embedding"], model.embed(["illness/0"]))
