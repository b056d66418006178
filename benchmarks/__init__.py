"""Speed and memory, measured through HTTP. Run each as `python -m benchmarks.NAME`."""
