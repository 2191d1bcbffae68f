"""Run training steps by replaying a CUDA graph, collectives included, so that Python overhead does not limit a GPU."""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

ALIGNMENT_BYTES = 128
"""The alignment of each packed tensor. Triton compiles narrower loads for an unaligned pointer."""


def capture_graph(function: Callable[[], None]) -> Callable[[], None]:
    """Run `function` once, which compiles its kernels, then capture it as a CUDA graph. Return the replay function.

    Capturing executes nothing, so the effects of `function` happen exactly once here.
    """
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    gc.collect()  # garbage-collecting an older graph during the capture would invalidate the capture
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # NCCL has a thread of its own
        function()
    return graph.replay


def _get_aligned_step_bytes(tensor: Tensor) -> int:
    """Return the size of one step's slice of `tensor` [steps, ...], rounded up to ALIGNMENT_BYTES."""
    return -(-tensor[0].nbytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES


def _create_views(records: Tensor, templates: Sequence[Tensor]) -> list[Tensor]:
    """View the uint8 `records` [steps, bytes] as one tensor [steps, ...] for each template's dtype and step shape."""
    parts = records.split([_get_aligned_step_bytes(template) for template in templates], 1)
    return [
        part[:, : template[0].nbytes].view(template.dtype).view(len(records), *template.shape[1:])
        for part, template in zip(parts, templates, strict=True)
    ]


class CudaGraphRunner:
    """Runs each step as one copy and one graph launch.

    A CUDA graph reads its inputs from fixed addresses. So the input tensors of a block of steps are packed into one
    byte record for each step, and a step copies its record to the static input buffer before the launch.
    """

    def __init__(self) -> None:
        self._shapes: list[torch.Size] = []
        self._replay_graph: Callable[[], None] | None = None

    def load_block(self, tensors: Sequence[Tensor]) -> None:
        """Pack a block's input `tensors`, each [steps, ...]. If their shapes have changed, the next step recaptures."""
        if (shapes := [tensor.shape for tensor in tensors]) != self._shapes:
            self._allocate_buffers(tensors)
            self._shapes = shapes
        for view, tensor in zip(self._record_views, tensors, strict=True):
            view.copy_(tensor)

    def run_step(self, index: int, step_function: Callable[[list[Tensor]], None]) -> None:
        """Run step `index` of the block. `step_function` takes one step's tensors, and is called only to capture."""
        self._static_record.copy_(self._records[index])
        if self._replay_graph is None:
            self._replay_graph = capture_graph(partial(step_function, self._static_inputs))
        else:
            self._replay_graph()

    def _allocate_buffers(self, tensors: Sequence[Tensor]) -> None:
        if self._replay_graph is not None:
            torch.cuda.synchronize()  # the old graph may still be running
            self._replay_graph = None
        records = tensors[0].new_zeros(len(tensors[0]), sum(map(_get_aligned_step_bytes, tensors)), dtype=torch.uint8)
        self._records = records.unbind()
        self._record_views = _create_views(records, tensors)
        self._static_record = torch.zeros_like(records[0])
        self._static_inputs = [view[0] for view in _create_views(self._static_record[None], tensors)]
