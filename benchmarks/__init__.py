"""Speed and memory measurements of torchroi; docs/benchmarks.md has the commands."""
