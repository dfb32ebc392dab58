import fuzz_paths  # noqa: F401
