"""`./run gpu-check`: builds, tests and benchmarks braid on a GPU, with no network and no package but PyTorch."""
