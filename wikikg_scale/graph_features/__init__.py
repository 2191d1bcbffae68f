"""Path and neighbourhood features of a triple, computed from the training graph."""
