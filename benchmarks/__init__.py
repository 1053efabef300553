"""The project's measurements. `python -m benchmarks` runs them; docs/performance.md shows the figures."""
