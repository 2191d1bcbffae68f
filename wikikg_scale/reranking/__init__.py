"""Rerank the embedding model's top candidates with features of the training graph, and calibrate their probabilities.

Start with `pipeline.py`. To add a reranker, implement `interface.Reranker` and add it to `registry.RERANKERS`.
"""
