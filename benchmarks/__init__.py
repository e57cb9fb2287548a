"""Speed and accuracy measurements. Run each from the repository's root, as `python -m benchmarks.NAME`."""
