"""Entity encoders, which map entity ids to embeddings: a lookup table, or hierarchical attention."""
