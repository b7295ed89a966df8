"""The benchmark suites. Run them by scripts/benchmark."""
