"""The hierarchical attention encoder (Chen et al. 2025). Equation numbers in this package refer to that paper."""
