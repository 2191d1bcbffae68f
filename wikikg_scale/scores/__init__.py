"""Score functions: their formulas, and the operators, offsets and metrics that let the fused kernels compute them."""
