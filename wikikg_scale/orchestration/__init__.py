"""Execute a training command from start to end: resolve, train or resume, fit the reranker, evaluate."""
