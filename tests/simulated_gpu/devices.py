"""Make simulated tensors report a CUDA device, and serve requests for that device with tagged CPU memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.simulated_gpu.memory import is_on_device, iter_tensors, record_access
from tests.simulated_gpu.streams import host, synchronize_host
from tests.simulated_gpu.violations import report_violation

PYTHON_DATA_FACTORIES = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
DEVICE_PROPERTIES = {
    Tensor.device.__get__: lambda: torch.device("cuda", host.device_index),
    Tensor.is_cuda.__get__: lambda: True,
    Tensor.is_cpu.__get__: lambda: False,
    Tensor.get_device: lambda: host.device_index,
}


@dataclass
class Placement:
    """Whether new tensors are on the device. Operators only see `device='cpu'`, so `OperatorMode` reads this."""

    explicit: bool | None = None  # from the Python call's `device` argument
    inferred: bool = True  # from its tensor arguments; defaults to True for C++ callers such as DDP


placement = Placement()


@contextmanager
def _set_placement(explicit: bool | None, inferred: bool) -> Iterator[None]:
    previous = placement.explicit, placement.inferred
    placement.explicit, placement.inferred = explicit, inferred
    try:
        yield
    finally:
        placement.explicit, placement.inferred = previous


def _is_cuda(device: torch.device | str | int) -> bool:
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index not in (None, host.device_index):
        report_violation(f"{device} is used while cuda:{host.device_index} is the current device")
    return device.type == "cuda"


def _move_tensor(
    tensor: Tensor, to_device: bool, dtype: torch.dtype | None = None, copy: bool = False, **options: Any
) -> Tensor:
    with _set_placement(to_device, to_device):
        return tensor.to("cpu", dtype or tensor.dtype, copy=copy or to_device != is_on_device(tensor), **options)


def _to_device_or_dtype(tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        to_device = is_on_device(args[0])
    else:
        to_device = is_on_device(tensor) if device is None else _is_cuda(device)
    return _move_tensor(tensor, to_device, dtype, copy, non_blocking=non_blocking)


def _to_numpy(tensor: Tensor, *args: Any, force: bool = False, **kwargs: Any) -> Any:
    if is_on_device(tensor) and not force:
        report_violation("a CUDA tensor cannot be converted to a NumPy array")
    return _move_tensor(tensor, to_device=False).numpy(force=force).__array__(*args, **kwargs)


def _to_list(tensor: Tensor) -> Any:
    if is_on_device(tensor):
        record_access([tensor], [])
        synchronize_host("tolist")
    return tensor.tolist()


METHOD_OVERRIDES: dict[object, Callable[..., Any]] = {
    Tensor.to: _to_device_or_dtype,
    Tensor.cpu: lambda tensor: _move_tensor(tensor, to_device=False),
    Tensor.cuda: lambda tensor, device="cuda", **options: _to_device_or_dtype(tensor, device, **options),
    Tensor.numpy: _to_numpy,
    Tensor.__array__: _to_numpy,
    Tensor.tolist: _to_list,
}


class DeviceMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if function in DEVICE_PROPERTIES and is_on_device(args[0]):
            return DEVICE_PROPERTIES[function]()
        if function in METHOD_OVERRIDES:
            return METHOD_OVERRIDES[function](*args, **kwargs)
        explicit = None if kwargs.get("device") is None else _is_cuda(kwargs["device"])
        if explicit:
            kwargs["device"] = "cpu"
        inferred = any(map(is_on_device, iter_tensors((args, kwargs))))
        if function in PYTHON_DATA_FACTORIES:
            with _set_placement(None, False):
                return _move_tensor(function(*args, **kwargs), inferred if explicit is None else explicit)
        with _set_placement(explicit, inferred):
            return function(*args, **kwargs)
