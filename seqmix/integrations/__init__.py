"""Bridges to transformers and flash-linear-attention. Nothing else in seqmix imports them."""
