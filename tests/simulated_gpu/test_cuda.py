"""The CUDA simulator detects injected faults, accepts correct code, and counts operations."""

from contextlib import suppress

import pytest
import torch

from tests.simulated_gpu import Violation, count_operations, run_on_simulated_gpus


def make_cuda_ones(*shape):
    return torch.ones(shape, device="cuda")


def capture_graph(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


def fork_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def add_cpu_tensor():
    make_cuda_ones(3) + torch.ones(3)


def index_cpu_tensor_with_cuda_indices():
    torch.ones(3)[make_cuda_ones(1).long()]


def convert_to_numpy():
    make_cuda_ones(3).numpy()


def suppress_violation():
    with suppress(Exception):
        add_cpu_tensor()


def mix_devices_in_backward():
    x = make_cuda_ones(3).requires_grad_()
    x.register_hook(lambda gradient: gradient * torch.ones(3))
    x.sum().backward()


def call_item_during_capture():
    capture_graph(lambda: make_cuda_ones(3).sum().item())


def copy_scalar_during_capture():
    capture_graph(lambda: torch.tensor(0.5, device="cuda"))


def replay_on_freed_memory():
    total, term = make_cuda_ones(3), [make_cuda_ones(3)]
    graph = capture_graph(lambda: total.add_(term[0]))
    term[0] = make_cuda_ones(3)
    graph.replay()


def launch_outside_capture_stream():
    x, side_stream = make_cuda_ones(3), fork_stream()

    def function():
        with torch.cuda.stream(side_stream):
            x.add_(1)

    capture_graph(function)


def leave_side_stream_unjoined():
    x = make_cuda_ones(3)

    def function():
        with torch.cuda.stream(fork_stream()):
            x.add_(1)

    capture_graph(function).replay()


def read_before_writer_finishes():
    x = make_cuda_ones(4, 4)
    with torch.cuda.stream(fork_stream()):
        x[:, :3].add_(1)
    x[:, 2:].sum()


def free_tensor_used_by_another_stream():
    x = make_cuda_ones(3)
    with torch.cuda.stream(fork_stream()):
        x.sum()
    del x
    make_cuda_ones(3)


@pytest.mark.parametrize(
    ("faulty_function", "message"),
    [
        (add_cpu_tensor, r"test_cuda.py:\d+: aten.add.Tensor .* both CUDA and CPU"),
        (index_cpu_tensor_with_cuda_indices, "both CUDA and CPU"),
        (convert_to_numpy, "NumPy"),
        (suppress_violation, "both CUDA and CPU"),
        (mix_devices_in_backward, "both CUDA and CPU"),
        (call_item_during_capture, "host sync during graph capture"),
        (copy_scalar_during_capture, "host sync during graph capture"),
        (replay_on_freed_memory, "freed after capture"),
        (launch_outside_capture_stream, "has not joined the capture"),
        (leave_side_stream_unjoined, "side stream not joined"),
        (read_before_writer_finishes, "race with another stream"),
        (free_tensor_used_by_another_stream, "freed memory that another stream still uses"),
    ],
)
def test_injected_fault_raises_violation(faulty_function, message):
    with pytest.raises(Violation, match=message):
        run_on_simulated_gpus(1, faulty_function)


def use_two_streams_safely():
    x, shared_tensor, side_stream = make_cuda_ones(4, 4), make_cuda_ones(3), fork_stream()
    with torch.cuda.stream(side_stream):
        x[:2, ::2].add_(1)
        shared_tensor.sum()
    x[2:].add_(2)
    x[:2, 1::2].add_(4)
    shared_tensor.record_stream(side_stream)
    del shared_tensor
    make_cuda_ones(3)
    torch.cuda.current_stream().wait_stream(side_stream)
    return x.sum().item()


def test_disjoint_slices_of_one_storage_do_not_race():
    assert run_on_simulated_gpus(1, use_two_streams_safely) == [16 + 4 * 1 + 8 * 2 + 4 * 4]


def replay_with_changed_inputs():
    total, term, factor = make_cuda_ones(2), make_cuda_ones(2), torch.tensor(2.0)
    graph = capture_graph(lambda: total.add_((term * factor).view(2)))
    after_capture = total.tolist()
    term.fill_(10)
    factor.fill_(1000)
    with count_operations() as counts:
        graph.replay()
        graph.replay()
    return after_capture, total.tolist(), counts


def test_replay_reads_current_device_memory_and_captured_cpu_scalars():
    ((after_capture, after_replays, counts),) = run_on_simulated_gpus(1, replay_with_changed_inputs)
    assert (after_capture, after_replays) == ([1, 1], [41, 41])
    assert [(x.name, x.replayed) for x in counts.launches] == [("aten.mul", True), ("aten.add_", True)] * 2
    assert (counts.replay_count, counts.host_syncs) == (2, [])


def count_sample_operations():
    x, ids = make_cuda_ones(4), make_cuda_ones(2).long()
    operations = {
        "view": lambda: x.view(2, 2).T[0],
        "allocation": lambda: x.new_empty(3),
        "host": lambda: torch.ones(3).sum().item(),
        "gather": lambda: x[ids],
        "item": lambda: x.sum().item(),
        "mask": lambda: x[x > 0],
        "tolist": x.tolist,
        "device to host": x.cpu,
        "host to device": lambda: torch.ones(3).to(x.device),
        "host to device, non-blocking": lambda: torch.ones(3).to(x.device, non_blocking=True),
    }
    results = {}
    for name, function in operations.items():
        with count_operations() as counts:
            function()
        results[name] = len(counts.launches), len(counts.host_syncs)
    return results, x.new_empty(1).isnan().item()


def test_launches_and_host_syncs_are_counted_and_new_memory_is_poisoned():
    ((counts, is_poisoned),) = run_on_simulated_gpus(1, count_sample_operations)
    assert is_poisoned
    assert counts == {
        "view": (0, 0),
        "allocation": (0, 0),
        "host": (0, 0),
        "gather": (1, 0),
        "item": (1, 1),
        "mask": (2, 1),
        "tolist": (0, 1),
        "device to host": (1, 1),
        "host to device": (1, 1),
        "host to device, non-blocking": (1, 0),
    }
