"""The NCCL simulator detects injected faults and replays collectives in a CUDA graph."""

import pytest
import torch
import torch.distributed as dist

from tests.simulated_gpu import Violation, count_operations, run_on_simulated_gpus
from tests.simulated_gpu.test_cuda import capture_graph, make_cuda_ones


def init_nccl():
    dist.init_process_group("nccl")
    torch.cuda.set_device(dist.get_rank())


def all_reduce_cpu_tensor():
    dist.all_reduce(torch.ones(3))


def overlap_two_communicators():
    other_group = dist.new_group()
    dist.all_reduce(make_cuda_ones(3), async_op=True)
    dist.all_reduce(make_cuda_ones(3), group=other_group)


def read_before_all_reduce_finishes():
    x = make_cuda_ones(3)
    dist.all_reduce(x, async_op=True)
    x.sum()


def capture_first_collective():
    capture_graph(lambda: dist.all_reduce(make_cuda_ones(3)))


def capture_gloo():
    group = dist.new_group(backend="gloo")
    capture_graph(lambda: dist.all_reduce(make_cuda_ones(3), group=group))


def destroy_group_before_graph():
    dist.all_reduce(make_cuda_ones(3))
    graph = capture_graph(lambda: dist.all_reduce(make_cuda_ones(3)))
    dist.destroy_process_group()
    graph.reset()


def run_with_nccl(function):
    init_nccl()
    function()


@pytest.mark.parametrize(
    ("faulty_function", "message"),
    [
        (all_reduce_cpu_tensor, "received a CPU tensor"),
        (overlap_two_communicators, "another communicator"),
        (read_before_all_reduce_finishes, "race with another stream"),
        (capture_first_collective, "first collective"),
        (capture_gloo, "host sync during graph capture"),
        (destroy_group_before_graph, "NCCL hangs"),
    ],
)
def test_injected_fault_raises_violation(faulty_function, message):
    with pytest.raises(Violation, match=message):
        run_on_simulated_gpus(1, run_with_nccl, faulty_function)


def replay_collectives():
    init_nccl()
    rank = dist.get_rank()
    inputs, even, uneven, total = make_cuda_ones(4), make_cuda_ones(4), make_cuda_ones(2 + 4 * rank), make_cuda_ones(1)

    def function():
        total.copy_(inputs.sum())
        reduction = dist.all_reduce(total, async_op=True)
        dist.all_to_all_single(even, inputs)
        dist.all_to_all_single(uneven, inputs, [1 + 2 * rank] * 2, [1, 3])
        reduction.wait()

    function()
    graph = capture_graph(function)
    inputs.copy_(torch.arange(4) + 10 * rank)
    with count_operations() as counts:
        graph.replay()
    graph.reset()
    dist.destroy_process_group()
    return [x.tolist() for x in (total, even, uneven)], counts


def test_graph_replays_collectives_on_new_values():
    (first, counts), (second, _) = run_on_simulated_gpus(2, replay_collectives)
    assert first == [[52], [0, 1, 10, 11], [0, 10]]
    assert second == [[52], [2, 3, 12, 13], [1, 2, 3, 11, 12, 13]]
    assert [(x.name, x.byte_count) for x in counts.collectives] == [("all_reduce", 4), *[("all_to_all_single", 16)] * 2]
    assert len({x.communicator for x in counts.collectives}) == 1
    assert (len(counts.launches), counts.host_syncs) == (2, [])
