"""What `seqmix train` is made of: reading text, splitting it, and the loop."""
