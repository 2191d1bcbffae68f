"""Compile every Triton kernel at production shapes without a GPU, and print one JSON line per kernel.

Run as `python -m tests.kernels.compilation 80 90`, without TRITON_INTERPRET. The wrappers run on meta tensors under a
mock driver that only reports its target, so Triton specialises the kernels as it would on a real GPU.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.cases import FORMS
from wikikg_scale import losses
from wikikg_scale.kernels import gpu
from wikikg_scale.kernels.gpu import probe
from wikikg_scale.kernels.interface import (
    LossInputs,
    NormRegulariser,
    Operands,
    OperandSpec,
    OptimiserParams,
    QueryGroups,
    RowState,
    Spans,
)
from wikikg_scale.kernels.neighbourhoods import (
    DEGREE_BUCKET_COUNT,
    AdjacencyLists,
    CompositionTables,
    EdgeWeights,
    NodeFeatures,
    RaggedLayout,
    TripleMask,
)
from wikikg_scale.losses import LossSettings


def make_floats(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_ids(*shape):
    return make_floats(*shape, dtype=torch.int64)


def launch_score_kernels(form, group_count, query_count, candidate_count, embedding_dim, dtype=torch.float32):
    table, pairs = make_floats(2_500_604, embedding_dim, dtype=dtype), make_ids(group_count, query_count)
    operands = Operands(*[make_floats(group_count, embedding_dim, dtype=dtype)] * 3)
    groups = QueryGroups(operands, table, pairs, pairs, table, make_ids(group_count, candidate_count))
    loss = losses.compute_adversarial_loss if form == FORMS[0] else losses.compute_softmax_loss
    known_targets = Spans(make_ids(99).int(), pairs, pairs)
    weight = make_floats(group_count, query_count, dtype=dtype)
    log_prior = make_floats(group_count, candidate_count, dtype=dtype)
    gpu.count_higher_scores(gpu.compute_scores(form, groups))
    query_losses, gradients = gpu.compute_loss_and_gradients(
        form, groups, LossInputs(loss, LossSettings(6, 1), groups.candidate_ids, known_targets, weight, log_prior)
    )
    gpu.add_regularisation(NormRegulariser(0.1, 0.1, 2), groups, weight, query_losses, gradients)
    spec = OperandSpec(make_ids(2, 3, 4), form.query_operator)
    relations = make_floats(535, 3, embedding_dim, dtype=dtype)
    gpu.make_operands(spec, relations, make_ids(group_count), make_ids(group_count))
    gpu.make_operands_backward(spec, relations, make_ids(group_count), make_ids(group_count), operands)


def launch_optimiser_kernels(embedding_dim, dtype=torch.float32):
    table, order = make_floats(2_500_604, embedding_dim, dtype=dtype), gpu.sort_indices(make_ids(66_560))
    slot_gradients = table[: len(order.rows)]
    state = RowState(table, table, table, make_ids(len(table)).int())
    params = OptimiserParams(make_floats(9, 8).double(), make_ids(1), 1e-8)
    gpu.fill_uniform(1, make_ids(len(table)), 0.1, table)
    gpu.apply_adam_catch_up(state, order, params)
    gpu.apply_adam_update(state, order, slot_gradients, params)
    gpu.apply_row_wise_update(state, order, slot_gradients, params)
    gpu.sum_rows(4000, order, slot_gradients)


def launch_encoder_kernels(embedding_dim, k=10, entity_count=2_500_604, directed_relation_count=1070, row_count=80_000):
    int64_ids = make_ids(entity_count)
    int32_ids = make_ids(entity_count).int()
    embeddings = make_floats(entity_count, embedding_dim)
    edges, layout = (
        AdjacencyLists(int64_ids, int32_ids, int32_ids, int32_ids),
        RaggedLayout(int64_ids, int64_ids, 5_000_000),
    )
    similar_rows, triple_mask = make_ids(entity_count, k).int(), TripleMask(int64_ids.bool(), True)
    features = NodeFeatures(
        int32_ids,
        int64_ids,
        int32_ids,
        make_floats(entity_count),
        similar_rows,
        make_floats(entity_count, k),
        similar_rows,
    )
    block = gpu.sample_edges(edges, layout, 1, triple_mask)
    inputs = gpu.gather_composition_inputs(features, edges, layout, triple_mask, torch.float32)
    keys = make_floats(directed_relation_count, embedding_dim // 2)
    relation_table = make_floats(directed_relation_count, embedding_dim)
    entry_count = directed_relation_count + DEGREE_BUCKET_COUNT + row_count
    weights = gpu.attend_tokens(inputs, keys)
    gpu.attend_tokens_backward(inputs, keys, weights)
    attention_tables = (
        make_floats(directed_relation_count, embedding_dim // 4),
        make_floats(entry_count, embedding_dim // 4),
    )
    tables = CompositionTables(
        make_floats(entry_count, embedding_dim),
        make_floats(row_count, embedding_dim),
        relation_table,
        make_floats(row_count),
        *attention_tables,
    )
    gpu.compose_embeddings_backward(inputs, weights, tables, gpu.compose_embeddings(inputs, weights, tables))
    edge_weights = EdgeWeights(
        relation_table, relation_table, make_floats(2, embedding_dim), make_floats(directed_relation_count // 2)
    )
    gpu.aggregate_messages_backward(
        block, embeddings, edge_weights, gpu.aggregate_messages(block, embeddings, edge_weights, torch.bfloat16)
    )


def launch_all():
    launch_score_kernels(FORMS[0], 512, 1, 128, 200)
    launch_score_kernels(FORMS[0], 64, 64, 128, 200)
    launch_score_kernels(FORMS[0], 1, 1, 2_500_604, 200)
    launch_score_kernels(FORMS[4], 64, 64, 128, 200)
    launch_score_kernels(FORMS[3], 64, 64, 128, 200)
    launch_score_kernels(FORMS[2], 512, 1, 128, 200, torch.float64)
    launch_score_kernels(FORMS[5], 512, 1, 128, 4000)
    launch_optimiser_kernels(200)
    gpu.permute_indices(gpu.hash_counters(2**62, make_ids(9)), make_ids(9), make_ids(9))
    probe._write_one[(1,)](make_ids(1).int())
    launch_encoder_kernels(256)


def describe_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    loads = sorted(set(re.findall(r"ld\.global\S*?((?:v\d\.)?b(?:32|64))", kernel.asm["ptx"])))
    sizes = {"registers": registers, "spilled": stack, "shared": kernel.metadata.shared}
    return {"name": kernel.name, "arch": kernel.metadata.target.arch, **sizes, "loads": loads}


def compile_launches(arch, launch):
    """Return the distinct kernels that `launch()` would run on a GPU of compute capability `arch`."""
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )
    triton.runtime.driver.set_active(driver)
    kernels = {}

    def compile_only(function, grid):
        def record(*args, **options):
            assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), grid
            kernel = function.run(*args, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = kernel

        return record

    triton.JITFunction.__getitem__ = compile_only
    launch()
    return list(kernels.values())


if __name__ == "__main__":
    for arch in sys.argv[1:]:
        for kernel in compile_launches(int(arch), launch_all):
            print(json.dumps(describe_kernel(kernel)))
