"""Score candidates with the embeddings, and retrieve the top k exactly or approximately."""
