"""The `weldnn` command, and the measuring tools it shares with the benchmarks."""
