"""The prepared graph: triples, labels, the filter index and evaluation negatives."""
