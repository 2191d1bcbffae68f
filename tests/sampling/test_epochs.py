"""The stream that oversamples a subset of the training triples."""

import numpy as np
import torch

from wikikg_scale.kernels import cpu
from wikikg_scale.sampling.epochs import EpochStream, OversampledStream, count_groups_per_epoch

GROUP_SIZE = 4
END_POSITION = 1000
SUBSET = np.arange(3, 390, 17)


def build_streams(graph, fraction):
    train = graph.triples("train")
    stream = EpochStream(train, graph.num_relations, GROUP_SIZE, 0, cpu, torch.device("cpu"))
    return stream, OversampledStream(stream, train, SUBSET, fraction, END_POSITION)


def test_oversampled_stream_interleaves_whole_epochs_of_subset_with_unchanged_stream(small_graph):
    train = small_graph.triples("train")
    stream, oversampled = build_streams(small_graph, 0.25)
    subset_group_count = 2 * count_groups_per_epoch(train.take(SUBSET), GROUP_SIZE)
    position = torch.arange(4 * subset_group_count)
    relations, indices = oversampled.get_groups(position)
    is_subset = position % 4 == 3
    assert torch.equal(indices[~is_subset], stream.get_groups(torch.arange(3 * subset_group_count))[1])
    assert sorted(x for x in indices[is_subset].flatten().tolist() if x >= 0) == SUBSET.repeat(2).tolist()
    assert ((train.relation[indices] == relations[:, None].numpy()) | (indices < 0).numpy()).all()


def test_oversampled_group_depends_only_on_its_position(small_graph):
    _, oversampled = build_streams(small_graph, 0.3)
    position = torch.tensor([97, 3, 50, 3])
    assert torch.equal(oversampled.get_groups(position)[1], oversampled.get_groups(torch.arange(100))[1][position])


def test_stream_continues_without_subset_after_end_position(small_graph):
    stream, oversampled = build_streams(small_graph, 0.25)
    position = torch.arange(END_POSITION, END_POSITION + 50)
    assert torch.equal(oversampled.get_groups(position)[1], stream.get_groups(position - END_POSITION // 4)[1])
