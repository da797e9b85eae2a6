"""Benchmarks of seqmix beside its peers. Run them as modules from the repository root."""
