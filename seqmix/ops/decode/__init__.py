"""The ops on tokens that continue a sequence, with what they keep of it from call to call.

A call of a few tokens runs on the decode kernels. Any other is the ordinary op on the kept tokens followed by
the new ones, which also serves the torch backend.
"""

from seqmix.ops.decode.convolution import short_convolution
from seqmix.ops.decode.delta import delta_rule
from seqmix.ops.decode.feed import Feed
from seqmix.ops.decode.path import path_attention
from seqmix.ops.decode.softmax import attention

__all__ = ["Feed", "attention", "delta_rule", "path_attention", "short_convolution"]
