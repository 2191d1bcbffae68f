"""Speed and memory benchmarks. Run each as a module from the repository's root."""
