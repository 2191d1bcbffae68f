"""Use a trained run: predictions, explanations and exports, in terms of labels."""
