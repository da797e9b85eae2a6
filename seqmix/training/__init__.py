"""What `seqmix train`, `convert`, `generate` and `export` are made of: text, the loop and checkpoints."""
