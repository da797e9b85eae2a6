"""Every registered type under the public laws, and under more cases of them than `check_layer` tries."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqmix import layer_types
from seqmix.testing import LAWS, check_layer
from seqmix.testing.sequences import check_masked, check_packed, check_reference
from tests.layers.support import (
    DERIVED,
    HIDDEN,
    assert_same,
    each_family,
    every_type,
    known_options,
    make_kernel_layer,
    make_layer,
    noise,
    outcome,
    types_like,
    unusual_options,
)

# These laws are checked once, with the options that strain them. The others get default and unusual options.
STRAINS = {
    "lengths": {},
    "head_sizes": {},
    "extremes": {"allow_neg_eigval": True},
    "precision": {"qk_norm": True},
}


def law_cases():
    """A CPU checks each law once for `kda` and the derived types, the strained ones under `-m slow`."""
    for name, law in itertools.product(layer_types(), LAWS):
        choices = {"strained": known_options(name, STRAINS[law])} if law in STRAINS else {}
        for label, options in (choices or {"default": {}, "unusual": unusual_options(name)}).items():
            is_sparing = name in (*DERIVED, "kda") and not torch.cuda.is_available()
            if law != "compilation" and not (is_sparing and label == "default"):
                marks = pytest.mark.slow if is_sparing and label == "strained" else ()
                yield pytest.param(name, law, options, id=f"{law}-{name}-{label}", marks=marks)


@pytest.mark.parametrize(("name", "law", "options"), [*law_cases()])
@pytest.mark.filterwarnings("error:Mismatch dtype")
def test_law(name, law, options, device):
    # The cache's laws run on the torch backend, which a GPU would only slow down.
    check_layer(name, laws=law, device="cpu" if law.startswith("cache") else device, **options)


@types_like("path_fox", "tape", "delta_product", slow=layer_types())
def test_compilation(name, device):
    """test_layer_training.py compiles the other types' own code too, without the ops'."""
    check_layer(name, laws="compilation", device=device, **known_options(name, {"forget_gate": True}))


@types_like("path_fox", "rope", "gated_deltanet")
def test_a_long_row_gives_the_recurrence(name, device):
    layer = make_layer(name, device)
    check_reference(layer, noise(1, 1100, HIDDEN, like=layer))


@every_type
def test_odd_head_sizes_give_the_recurrence(name, device):
    options = {"head_dim": 33, "head_v_dim": 17, "rope_fraction": 32 / 33}
    layer = make_layer(name, device, **known_options(name, options))
    check_reference(layer, noise(1, 70, HIDDEN, like=layer))


@types_like("path_fox", "alibi", "tape", "delta_product")
@pytest.mark.usefixtures("nan_buffers")
def test_triton_backend_gives_the_recurrence(name, device):
    layer = make_kernel_layer(name, device, backend="triton", **known_options(name, {"forget_gate": True}))
    x = noise(2, 24, HIDDEN, like=layer)
    mask = torch.ones(2, 24, dtype=torch.bool, device=device)
    mask[0, :3] = mask[1, 10:15] = False
    actual = outcome(layer, x, attention_mask=mask)
    layer.double().backend = "reference"
    assert_same(actual, outcome(layer, x.double(), attention_mask=mask), budget=1e-4)


@each_family
@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=4),
    tail=st.integers(0, 30),
    unusual=st.booleans(),
)
def test_packed_equals_separate(name, device, lengths, tail, unusual):
    layer = make_layer(name, device, **(unusual_options(name) if unusual else {}))
    check_packed(layer, lengths, tail, torch.int32 if unusual else torch.int64)


masks = st.integers(0, 70).flatmap(
    lambda length: st.lists(
        st.lists(st.integers(0, 1), min_size=length, max_size=length), min_size=1, max_size=3
    )
)


@each_family
@given(
    rows=masks,
    filler=st.sampled_from([100.0, float("nan")]),
    dtype=st.sampled_from([torch.bool, torch.long, torch.float]),
)
def test_padding_anywhere_equals_the_unpadded_run(name, device, rows, filler, dtype):
    check_masked(make_layer(name, device), rows, filler, dtype)
