"""The papers' experiments, run on seqmix's layers."""
