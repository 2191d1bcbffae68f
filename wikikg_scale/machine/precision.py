"""Select the floating-point type of the matrix products in training."""

import torch


def select_matmul_dtype(precision: str, weight_dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Resolve `precision`, which is auto, bfloat16 or full. Only float32 weights are multiplied in bfloat16."""
    use_bfloat16 = precision == "bfloat16" or (precision == "auto" and _supports_bfloat16(device))
    return torch.bfloat16 if use_bfloat16 and weight_dtype == torch.float32 else weight_dtype


def _supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
