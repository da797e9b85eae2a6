"""`seqmix check`: the cases that cover a card's kernels, and the command that runs them."""
