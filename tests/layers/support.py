"""What the layer and model tests share."""

import pytest
import torch

import seqmix
from seqmix.layers.registry import type_options
from seqmix.testing.subject import HIDDEN, Subject, assert_same, noise, outcome, set_decay

__all__ = ["HIDDEN", "assert_same", "noise", "outcome", "set_decay"]

every_type = pytest.mark.parametrize("name", seqmix.layer_types())


# Short files on the parts that the core types use too. A CPU leaves them out of the costliest tests.
DERIVED = ("fire", "gated_deltanet2", "gla", "mamba2", "mla", "randpe", "t5", "xpos")
CORE = [name for name in seqmix.layer_types() if name not in DERIVED]


def types_params(*chosen, slow=CORE):
    """For a costly test. A GPU runs every type, the usual run on a CPU those `chosen`, and `-m slow` `slow`.

    Choose so that the others add no code that the test is about: `path_fox` runs all that `path` does.
    """
    if torch.cuda.is_available():
        return seqmix.layer_types()
    return [*chosen, *(pytest.param(name, marks=pytest.mark.slow) for name in slow if name not in chosen)]


def types_like(*chosen, slow=CORE):
    return pytest.mark.parametrize("name", types_params(*chosen, slow=slow))


# Between them they use every op, with and without a gate, and every kind of cached state.
FAMILIES = ("path_fox", "fox", "tape", "gated_deltanet", "delta_product")
each_family = types_like(*FAMILIES)

# Each type takes those of these that it knows.
_UNUSUAL_OPTIONS = {
    "head_dim": 6,
    "num_kv_heads": 1,
    "window": 67,
    "qk_norm": True,
    "zero_centered_norm": True,
    "scale": 0.7,
    "bias": True,
    "sinks": True,
    "softcap": 1.5,
    "prune": False,
    "w_rank": None,
    "scale_gate": True,
    "num_v_heads": 4,
    "head_v_dim": 5,
    "conv_size": 2,
    "allow_neg_eigval": True,
    "norm_eps": 1e-2,
    "rope_base": 50.0,
    "rope_fraction": 2 / 3,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    "output_gate": True,
    "num_steps": 3,
    "forget_gate": True,
    "gate_bias": True,
    "gate_rank": 3,
    "gate_normalizer": 4.0,
    "num_buckets": 7,
    "max_distance": 20,
    "mlp_width": 5,
    "threshold": 9.0,
    "scale_base": 8.0,
    "max_positions": 30,
    "kv_lora_rank": 7,
    "q_lora_rank": 5,
    "rope_interleave": True,
}


def known_options(name, options):
    return {key: value for key, value in options.items() if key in type_options(name)}


def unusual_options(name):
    return known_options(name, _UNUSUAL_OPTIONS)


def make_layer(name, device="cpu", num_heads=2, seed=0, **options):
    """A small seeded layer with weak decay. By default it is float64, where the laws hold to 1e-9."""
    torch.manual_seed(seed)
    return Subject(name, device).build(seed, num_heads=num_heads, **options)


def make_kernel_layer(name, device, **options):
    """A layer that a GPU runs on the kernels."""
    return Subject(name, device).build_for_kernels(**options)
