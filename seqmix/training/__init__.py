"""What `seqmix train` and `seqmix generate` are made of: reading text, the loop, and sampling."""
