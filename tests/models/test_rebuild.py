"""What is saved is what loads, or saving is refused."""

import copy
import itertools
import os

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import seqmix
from seqmix import HybridLM
from seqmix.layers import PaTHAttention, registry
from seqmix.models import parts
from tests.models.support import IDS, assert_same_model, make_model


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"type": "nope"}, {"type": "alibi"}, r"a \S*ALiBiAttention instead of a \S*NoPEAttention"),
        ({"type": "path"}, {"type": "path", "window": 2}, "window 2 instead of None"),
        ({"type": "rope"}, {"type": "rope", "rope_base": 50}, ".*50"),
        ({"type": "tape"}, {"type": "tape", "rope_base": 50}, ".*50"),
        ({"type": "deltanet"}, {"type": "deltanet", "allow_neg_eigval": True}, "allow_neg_eigval True"),
        ({"type": "deltanet"}, {"type": "deltanet", "norm_eps": 0.5}, "eps 0.5 instead of 1e-05"),
    ],
)
def test_a_swapped_layer_is_saved_only_once_the_config_says_so(before, after, message, tmp_path):
    model, wanted = make_model([before]), make_model([before, after])
    model.layers[1].mixer = wanted.layers[1].mixer
    with pytest.raises(ValueError, match=f"differs from its config.*layers.1.mixer.* (has|is) {message}"):
        model.save(tmp_path)
    assert not os.listdir(tmp_path)
    model.config = wanted.config
    model.layers[0].mixer.backend = "torch"  # which changes no result
    model.save(tmp_path)
    model.layers[0].mixer.backend = "auto"
    assert_same_model(HybridLM.load(tmp_path), model)


def test_a_change_is_found_inside_wrappers(tmp_path):
    model = make_model("path")
    mixer = model.layers[0].mixer
    model.layers[0].mixer = torch.compile(checkpoint_wrapper(mixer), backend="eager")
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    model.save(tmp_path)
    mixer.window = 2
    with pytest.raises(ValueError, match=r"layers\.0\.mixer has window 2"):
        model.save(tmp_path)


def test_an_option_that_a_layer_fills_in_itself_does_not_stop_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))
    serials = itertools.count()

    @seqmix.register("numbered")
    class Numbered(PaTHAttention):
        def __init__(self, hidden_size, num_heads, *, serial=None, **options):
            super().__init__(hidden_size, num_heads, **options)
            self.serial = next(serials) if serial is None else serial

    model = make_model("numbered")
    model.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)


def test_compiled_parts_are_saved_under_their_plain_names(tmp_path):
    model = make_model()
    compiled = copy.deepcopy(model)
    compiled.layers[0] = torch.compile(compiled.layers[0], backend="eager")
    compiled.lm_head = torch.compile(compiled.lm_head, backend="eager")
    compiled.norm.forward = torch.compile(compiled.norm.forward, backend="eager")
    compiled.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)


def swap_the_activation(model):
    geglu = parts.GeGLU(16, model.config.intermediate_size)
    geglu.load_state_dict(model.layers[1].mlp.state_dict())
    model.layers[1].mlp = geglu


def swap_a_projection(model):
    class Linear(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh()

    model.layers[0].mixer.o_proj.__class__ = Linear


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (swap_the_activation, r"layers.1.mlp is a \S*GeGLU instead of a \S*SwiGLU"),
        (swap_a_projection, r"layers.0.mixer.o_proj is a \S*<locals>.Linear instead of a torch\S*Linear"),
        (lambda model: setattr(model, "norm", torch.nn.LayerNorm(16, bias=False)), r"norm is a \S*LayerNorm"),
        (lambda model: setattr(model.norm, "eps", 1.0), "norm has eps 1.0 instead of 1e-05"),
        (lambda model: setattr(model.embed_tokens, "max_norm", 1.0), "embed_tokens has max_norm 1.0"),
        (lambda model: setattr(model.layers[0].mlp, "forward", torch.tanh), "has had its forward replaced"),
        (lambda model: model.layers[0].mixer.w_proj.append(torch.nn.Tanh()), "w_proj has an added 2"),
        (lambda model: setattr(model, "lm_head", torch.nn.Linear(16, 3, bias=False)), "lm_head.weight has"),
        (lambda model: model.layers.pop(1), "layers.1.mixer_norm.weight is missing"),
    ],
)
def test_a_changed_model_does_not_replace_one_that_loads(change, message, tmp_path):
    model = make_model("path")
    model.save(tmp_path)
    changed = copy.deepcopy(model)
    change(changed)
    with pytest.raises(ValueError, match=f"differs from its config.*{message}"):
        changed.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)


def test_a_users_mlp_may_keep_scratch_state_but_not_change_its_options(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MLPS", dict(parts._MLPS))

    @seqmix.register_mlp("scaled")
    class Scaled(parts.SwiGLU):
        def __init__(self, hidden_size, intermediate_size, gain=1.0):
            super().__init__(hidden_size, intermediate_size)
            self.factor, self.calls, self.squash = gain, 0, lambda x: x.tanh()

        def forward(self, x):
            self.calls += 1
            return self.factor * self.squash(super().forward(x))

    model = make_model(mlp="scaled")
    model(IDS)
    model.save(tmp_path)
    model.layers[0].mlp = Scaled(16, model.config.intermediate_size)
    model.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)
    model.layers[0].mlp = Scaled(16, model.config.intermediate_size, gain=2.0)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp has factor 2\.0 instead of 1\.0"):
        model.save(tmp_path)
