"""Utilities shared by the tests and the benchmarks. Not part of the wheel."""
