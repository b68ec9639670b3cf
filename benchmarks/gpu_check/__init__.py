"""`make gpu-check`: the tests, benchmarks and whole-engine runs that need a GPU, and one report of them."""
