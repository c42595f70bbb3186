"""The built-in graph and the public benchmarks."""
