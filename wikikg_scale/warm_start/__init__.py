"""Initialise a run from another run or from embeddings."""
