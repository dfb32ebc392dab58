"""The suites that `warploom.bench.SUITES` lists."""
