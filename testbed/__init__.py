"""What the tests and the benchmarks both build on: servers, made-up data, the soak and the fuzzer."""
