"""Looking inside layers: the weight that each token puts on each other, with the gates and beta."""

from seqmix.inspection.maps import AttentionMap, attention_maps, record_attention_maps
from seqmix.inspection.plot import plot_attention_maps

__all__ = ["AttentionMap", "attention_maps", "plot_attention_maps", "record_attention_maps"]
