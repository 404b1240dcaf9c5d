"""The fuzzer, and the parsers that it feeds."""
