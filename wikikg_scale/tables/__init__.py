"""Sharded and replicated embedding tables, and their row-wise optimisers."""
