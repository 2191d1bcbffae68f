"""Scan a whole graph for its most probable missing triples (`discover`) and its least probable ones (`audit`)."""
