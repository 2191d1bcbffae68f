"""Hyperparameter search on the validation split, within a time budget."""
