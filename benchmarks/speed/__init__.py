"""The parts of the speed benchmarks. A "side" is one of the programs that a benchmark compares."""
