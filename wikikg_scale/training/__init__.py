"""Training: the objective, the step and the loop."""
