"""Rank validation and test triples, and compute metrics from the ranks."""
