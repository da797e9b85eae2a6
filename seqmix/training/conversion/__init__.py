"""Turning a trained model's `rope` layers into PaTH layers."""

from seqmix.training.conversion.run import Conversion, convert

__all__ = ["Conversion", "convert"]
