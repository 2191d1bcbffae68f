"""Intercept ATen operators to detect mixed devices and host syncs, and to record their reads and writes."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.simulated_gpu.counts import count_launch
from tests.simulated_gpu.devices import placement
from tests.simulated_gpu.memory import is_on_device, iter_tensors, mark_on_device, poison_tensor, record_access
from tests.simulated_gpu.streams import enqueue, host, synchronize_host
from tests.simulated_gpu.violations import report_violation

aten = torch.ops.aten
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
SHAPE_ONLY_INPUTS = {aten.zeros_like, aten.ones_like, aten.full_like, aten.new_zeros, aten.new_ones, aten.new_full}
COPIES = {aten.copy_, aten._to_copy}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OperatorCall:
    """An operator with its arguments, and the tensors that it reads and writes."""

    def __init__(self, operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.packet = operator.overloadpacket
        self.args = args
        self.kwargs = kwargs
        schema = operator._schema.arguments
        self.named_arguments = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
        mutated = [self.named_arguments.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
        self.written = list(iter_tensors(mutated))
        self.read = [] if self.packet in ALLOCATIONS | SHAPE_ONLY_INPUTS else list(iter_tensors((args, kwargs)))

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)


def _is_result_on_device(call: OperatorCall) -> bool:
    if call.written:
        return all(map(is_on_device, call.written))
    if "device" in call.kwargs and placement.explicit is not None:
        return placement.explicit
    inputs = list(iter_tensors((call.args, call.kwargs)))
    return any(map(is_on_device, inputs)) if inputs else placement.inferred


def _get_sync_cause(call: OperatorCall, result_on_device: bool) -> str | None:
    """Return why `call` synchronises the host, or None if it does not.

    Mixing devices is a violation, except in copies, in indices, and for CPU scalars, which are passed by value.
    """
    host_inputs = [x for x in call.read if not is_on_device(x)]
    if call.packet in COPIES and not result_on_device:
        return "device-to-host copy"
    if call.packet in COPIES and host_inputs:
        return None if call.named_arguments.get("non_blocking") and not host.capture else "host-to-device copy"
    if call.packet in INDEXING and is_on_device(call.args[0]):
        return _get_indexing_sync_cause(call, host_inputs)
    if not result_on_device or call.packet in INDEXING or any(x.dim() for x in host_inputs):
        report_violation(f"{call.operator} received both CUDA and CPU tensors")
    if DATA_DEPENDENT_TAGS & set(call.operator.tags) and call.named_arguments.get("output_size") is None:
        return call.packet.__name__
    return None


def _get_indexing_sync_cause(call: OperatorCall, host_inputs: list[Tensor]) -> str | None:
    indices, values = list(iter_tensors(call.args[1])), call.named_arguments.get("values")
    if values is not None and values.dim() and not is_on_device(values):
        report_violation(f"{call.operator} received both CUDA and CPU tensors")
    if any(x.dtype == torch.bool for x in indices):
        return "boolean mask indexing"
    return "host-to-device copy" if host_inputs else None


def _record_launch(call: OperatorCall, outputs: list[Tensor]) -> None:
    record_access(call.read, call.written + outputs)
    if any(x.numel() for x in call.written + outputs):
        count_launch(str(call.packet))


def _run_eagerly(call: OperatorCall, result_on_device: bool) -> Any:
    result = call.run()
    outputs = [x for x in iter_tensors(result) if not call.written and not is_on_device(x)]
    for tensor in outputs if result_on_device else []:
        mark_on_device(tensor)
        if call.packet in ALLOCATIONS:
            poison_tensor(tensor)
    if call.packet not in ALLOCATIONS:
        _record_launch(call, outputs)
    return result


def _allocate_poisoned_like(tensor: Tensor) -> Tensor:
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    mark_on_device(result)
    poison_tensor(result)
    return result


def _capture_call(call: OperatorCall) -> Any:
    """Add `call` to the graph without executing it. Output shapes are inferred on the meta device."""
    if call.written:
        enqueue(_replay_call, call.operator, call.args, call.kwargs, [])
        return call.written[0] if len(call.operator._schema.returns) == 1 else tuple(call.written) or None
    args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (call.args, call.kwargs))
    if "device" in kwargs:
        kwargs["device"] = "meta"
    result = tree_map_only(Tensor, _allocate_poisoned_like, call.operator(*args, **kwargs))
    enqueue(_replay_call, call.operator, call.args, call.kwargs, list(iter_tensors(result)))
    return result


def _replay_call(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], outputs: list[Tensor]) -> None:
    call = OperatorCall(operator, args, kwargs)
    for output, values in zip(outputs, iter_tensors(call.run()), strict=False):
        output.copy_(values)
    _record_launch(call, outputs)


def _simulate_call(call: OperatorCall) -> Any:
    result_on_device = _is_result_on_device(call)
    if not result_on_device and not any(map(is_on_device, call.read)):
        return call.run()
    sync_cause = _get_sync_cause(call, result_on_device)
    if host.capture and call.packet not in ALLOCATIONS and not sync_cause:
        return _capture_call(call)
    if host.capture and sync_cause:
        synchronize_host(sync_cause)
    result = _run_eagerly(call, result_on_device)
    if sync_cause:
        synchronize_host(sync_cause)
    return result


def _runs_no_kernel(operator: OpOverload) -> bool:
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags or operator is aten._unsafe_view.default
    return is_view or operator.namespace != "aten"


class OperatorMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if _runs_no_kernel(operator):
                return operator(*args, **(kwargs or {}))
            return _simulate_call(OperatorCall(operator, args, kwargs or {}))
