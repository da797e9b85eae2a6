"""The contract that every layer type keeps, as a check for your own."""

from seqmix.testing.contract import LAWS, check_layer

__all__ = ["LAWS", "check_layer"]
