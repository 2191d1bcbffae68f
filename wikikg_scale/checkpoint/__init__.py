"""Checkpoints that can be saved and loaded at any world size: Arrow shards and a JSON manifest."""
