"""Checks that precede training: the memory estimate and the GPU self-test."""
