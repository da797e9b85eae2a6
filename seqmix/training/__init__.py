"""What `seqmix train`, `generate` and `export` are made of: text, the loop, checkpoints and sampling."""
