"""The largest sizes that a config may ask for, so that a typo is refused before anything is built."""

from seqmix.layers.options import positive_int

MAX_LAYERS = 4096

LIMITS = {
    "vocab_size": 2**24,
    "hidden_size": 2**17,
    "intermediate_size": 2**20,
    "num_layers": MAX_LAYERS,
    **dict.fromkeys(("num_heads", "num_kv_heads", "num_v_heads", "num_steps"), 2**14),
    **dict.fromkeys(("head_dim", "head_v_dim", "conv_size", "w_rank"), 2**17),
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "gate_rank", "num_buckets", "mlp_width"), 2**17),
    "max_positions": 2**27,
}


def checked_size(name: str, value: object) -> int:
    size = positive_int(name, value)
    if size > LIMITS[name]:
        raise ValueError(f"{name} must be at most {LIMITS[name]:,}, got {size:,}")
    return size
