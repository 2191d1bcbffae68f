"""The PTX emulator detects faults injected into Triton kernels, and runs the correct versions."""

import pytest
import torch
import triton
import triton.language as tl

from tests.simulated_gpu import Violation, count_operations, run_on_simulated_gpus
from tests.simulated_gpu.test_cuda import capture_graph, fork_stream

SIZE = tl.constexpr(128)


@triton.jit
def _double(source, destination):
    offsets = tl.arange(0, SIZE)
    tl.store(destination + offsets, 2 * tl.load(source + offsets))


@triton.jit
def _reverse(values, BARRIER: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    x = tl.load(values + SIZE - 1 - offsets)
    if BARRIER:
        tl.debug_barrier()
    tl.store(values + offsets, x)


@triton.jit(do_not_specialize=["offset"])
def _clear_as_if_aligned(values, offset):
    tl.store(tl.multiple_of(values + offset + tl.arange(0, 4 * SIZE), 16), 0)


def make_cuda_range(count=SIZE.value):
    return torch.arange(count, dtype=torch.float32, device="cuda")


def pass_cpu_tensor():
    _double[(1,)](make_cuda_range().cpu(), make_cuda_range())


def write_past_slice_end():
    _double[(1,)](make_cuda_range(), make_cuda_range()[:-1])


def write_same_address_from_two_programs():
    _double[(2,)](make_cuda_range(), make_cuda_range())


def omit_barrier():
    _reverse[(1,)](make_cuda_range(), BARRIER=False)


def declare_false_alignment():
    _clear_as_if_aligned[(1,)](make_cuda_range(1024), 1)


def read_kernel_output_on_another_stream():
    source, destination = make_cuda_range(), make_cuda_range()
    with torch.cuda.stream(fork_stream()):
        _double[(1,)](source, destination)
    destination.sum()


@pytest.mark.parametrize(
    ("faulty_function", "message"),
    [
        (pass_cpu_tensor, "CPU tensor for `source`"),
        (write_past_slice_end, r"out of bounds at test_launches.py:\d+, `.*st.global"),
        (write_same_address_from_two_programs, "race between programs"),
        (omit_barrier, "race between warps"),
        (declare_false_alignment, "misaligned"),
        (read_kernel_output_on_another_stream, "race with another stream"),
    ],
)
def test_injected_fault_raises_violation(faulty_function, message):
    with pytest.raises(Violation, match=message):
        run_on_simulated_gpus(1, faulty_function)


def launch_correct_kernels():
    source, destination, side_stream = make_cuda_range(), make_cuda_range(), fork_stream()
    with torch.cuda.stream(side_stream):
        _double[(1,)](source, destination)
    source.sum()  # no race: the kernel only reads `source`
    torch.cuda.current_stream().wait_stream(side_stream)
    graph = capture_graph(lambda: _reverse[(1,)](destination, BARRIER=True))
    with count_operations() as counts:
        graph.replay()
    return destination.tolist(), [x.name for x in counts.launches]


def test_correct_kernels_run_and_replay():
    assert run_on_simulated_gpus(1, launch_correct_kernels) == [(list(range(254, -1, -2)), ["_reverse"])]
