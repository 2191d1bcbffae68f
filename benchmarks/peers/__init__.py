"""Compare wikikg-scale with plain PyTorch, PyKEEN and PyTorch-BigGraph:  python -m benchmarks.peers"""
