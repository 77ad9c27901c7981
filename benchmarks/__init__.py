"""Each part measures one job beside its baseline, in one run. `python -m benchmarks` runs them."""
