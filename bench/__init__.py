"""braid beside PyTorch: see ./run bench --help."""
