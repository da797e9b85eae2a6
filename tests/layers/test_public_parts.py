"""A user's own recurrence and softmax, and the rule that the built-in types use nothing more."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest
import torch

import seqmix
from seqmix.integrations import fla_layers
from seqmix.layers import SequenceMixer, StreamMixer, registry
from seqmix.models.generation import GraphedStep
from seqmix.testing import check_layer
from seqmix.testing.driver import Driver
from tests.layers.manual import EXAMPLES, manual
from tests.layers.support import HIDDEN, make_layer, noise

API = (Path(__file__).parents[2] / "docs" / "api.md").read_text(encoding="utf-8")
TYPES = [*(registry._TYPES[name] for name in seqmix.layer_types()), fla_layers.FlaLayer]


@pytest.fixture
def page(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", manual().types)
    return manual()


@pytest.mark.parametrize(
    "path", sorted({Path(inspect.getfile(cls)) for cls in TYPES}), ids=lambda path: path.name
)
def test_built_in_types_use_public_names_only(path):
    public = {name.rpartition(".")[2] for name in re.findall(r":: (seqmix[\w.]+)", API)}
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    imported = [
        alias.name
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
        if getattr(node, "module", alias.name).startswith("seqmix")
    ]
    assert imported
    assert set(imported) <= public

    # A name with an underscore must be the file's own: defined there, and no hook of a base class.
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    stored = [node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {getattr(node, "attr", None) or getattr(node, "id", "") for node in stored}
    private = {name for name in used | own if re.match("_[a-z]", name)}
    assert private - (own - set(dir(StreamMixer))) == set()


@pytest.mark.parametrize("index", range(3), ids=["recurrence", "history", "no cache"])
def test_the_manuals_types_keep_every_law(index, page):
    (layer_type,), options = page.checks[index]
    check_layer(layer_type, **options)


def test_the_manuals_recurrence_is_about_40_lines_and_generates(page):
    assert len([line for line in EXAMPLES[0].splitlines() if line]) <= 40
    assert page.ids.shape == (1, 8)


def test_the_manuals_softmax_follows_its_window_and_grouped_heads(page):
    options = {"num_heads": 4, "num_kv_heads": 2, "window": 3}
    rope = seqmix.build("rope", HIDDEN, softcap=0.5, dtype=torch.float64, **options)
    capped = seqmix.build("capped", HIDDEN, cap=0.5, dtype=torch.float64, **options)
    capped.load_state_dict(rope.state_dict())
    x = noise(2, 9, HIDDEN, like=rope)
    torch.testing.assert_close(capped(x), rope(x))
    check_layer("capped", laws=["packing", "cache_padding", "cache_rollback"], **options)


def test_cacheable_must_be_the_truth(page):
    with pytest.raises(AssertionError, match=r"'cache_splits': NotImplementedError: RunningSum cannot take"):
        check_layer(page.RunningSum, laws="cache_splits")
    with pytest.raises(AssertionError, match="'cache_select': nothing was raised"):
        check_layer("my_gla", laws="cache_select", cacheable=False)


def test_users_types_generate_what_the_full_pass_predicts(page, monkeypatch):
    monkeypatch.setitem(registry._TYPES, "sum", page.RunningSum)
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": HIDDEN, "num_heads": 2, "num_layers": 5}
    model = seqmix.HybridLM(seqmix.HybridConfig(**sizes, layer_types="my_gla,sum,path,capped,sum")).double()
    prompts, mask = torch.randint(11, (2, 5)), torch.tensor([[0, 0, 1, 1, 1], [1, 0, 1, 1, 1]])
    ids = model.generate(prompts, 6, attention_mask=mask)
    logits = model(ids[:, :-1], attention_mask=torch.nn.functional.pad(mask, (0, 5), value=1))
    assert torch.equal(logits[:, 4:].argmax(-1), ids[:, 5:])

    cache = model.new_cache(2, recompute=True)
    torch.testing.assert_close(model(prompts, attention_mask=mask, cache=cache), logits[:, :5])
    torch.testing.assert_close(model(ids[:, 5:-1], cache=cache), logits[:, 5:])
    assert not cache.capturable


@pytest.mark.gpu
@torch.no_grad()
def test_users_types_decode_in_a_cuda_graph(page):
    for name in ("my_gla", "capped"):
        layer = make_layer(name, "cuda", dtype=torch.float32, backend="auto")
        driver = Driver(layer, 2, max_length=40, max_rollback=2)
        driver.feed_counts(9, 4)
        step = GraphedStep(functools.partial(type(layer).forward, layer, cache=driver.cache))
        layer.forward = lambda x, step=step, **_: step(x)
        for _ in range(4):
            driver.feed(1)
            driver.feed(1)
            driver.rollback([1, 0])


def masked_sum(v, *, initial_state, cu_seqlens):
    """A running sum that keeps sequences apart by multiplying with 0, as a parallel form does."""
    if cu_seqlens is None:
        return initial_state[:, None] + v.cumsum(1), initial_state + v.sum(1)
    time = torch.arange(v.shape[1])
    member = ((time >= cu_seqlens[:-1, None]) & (time < cu_seqlens[1:, None])).to(v.dtype)
    assert member.sum() == len(time), "the sequences must cover the row"
    out = torch.einsum("ts,bshd->bthd", (member.T @ member).tril(), v)
    final = initial_state + torch.einsum("nt,thd->nhd", member, v[0])
    return out + torch.einsum("nt,nhd->thd", member, initial_state), final


def with_mix(mix):
    return type(
        "Own", (seqmix.layers.NoPEAttention,), {"mix": lambda self, heads, context: mix(heads, context)}
    )


def test_a_recurrence_in_parallel_form_keeps_a_nan_in_its_row():
    own = with_mix(lambda h, context: context.recurrence(masked_sum, h["v"], state_shape=h["v"].shape[2:]))
    driver = Driver(make_layer(own), 2, max_rollback=3)
    driver.feed_counts(6, 2)
    driver.poison(0, 3)
    assert (
        driver.layer(noise(2, 2, HIDDEN, like=driver.layer), cache=driver.cache.clone())[1].isfinite().all()
    )
    driver.rollback([3, 0])
    driver.feed(2)
    driver.poison(0, 9)  # It reaches the state.
    y = driver.layer(noise(2, 2, HIDDEN, like=driver.layer), cache=driver.cache)
    assert y[0].isnan().all()
    assert y[1].isfinite().all()


def test_positions_count_from_each_documents_start():
    seen = []
    layer = make_layer(with_mix(lambda heads, context: seen.append(context.positions.tolist()) or heads["v"]))
    x = noise(1, 6, HIDDEN, like=layer)
    layer(x)
    layer(x, cu_seqlens=torch.tensor([0, 2, 2, 6]))
    assert seen == [[[0, 1, 2, 3, 4, 5]], [[0, 1, 0, 1, 2, 3]]]


def test_history_keeps_rows_as_rows_and_any_dtype():
    def mix(heads, context):
        rows, tokens = heads["v"].shape[:2]
        seen[:] = context.history(context.positions.expand(rows, tokens), heads["v"][..., 0, 0] == 0)
        return heads["v"]

    seen, layer = [], make_layer(with_mix(mix))
    x, mask, cache = noise(2, 3, HIDDEN, like=layer), torch.tensor([[0, 1, 1], [1, 1, 1]]), layer.new_cache(2)
    layer(x, attention_mask=mask)
    assert seen[1].shape == (2, 3, 3)
    layer(x, attention_mask=mask, cache=cache)
    layer(x[:, :1], cache=cache)
    (positions, flags), visible = seen
    assert (positions.tolist(), flags.dtype) == ([[0, 1, 2, 0], [0, 1, 2, 3]], torch.bool)
    assert visible.int().tolist() == [[[1, 1, 1, 0]], [[1, 1, 1, 1]]]


def test_unpad_is_inherited_only_with_the_mix():
    # These three attend outside the ops, and so need the guard against another document's NaN.
    guarded = {cls.__name__ for cls in TYPES[:-1] if not cls.unpad}
    assert guarded == {"FIREAttention", "T5Attention", "XPosAttention"}
    assert type("Same", (seqmix.layers.PaTHAttention,), {}).unpad
    assert not with_mix(None).unpad
    assert not SequenceMixer.unpad


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        (lambda h, c: c.recurrence(masked_sum, state_shape=(1,)), "needs at least one tensor"),
        (lambda h, c: c.recurrence(masked_sum, None, state_shape=(1,)), "takes tensors, got NoneType"),
        (lambda h, c: c.history(h["v"].transpose(1, 2)), r"\[batch=1, time=3, ...\], got \[1, 2, 3, 8\]"),
        (lambda h, c: c.recurrence(lambda v, **_: v, h["v"], state_shape=(1,)), "must return two tensors"),
        (
            lambda h, c: c.recurrence(lambda v, **_: (v, v), h["v"], state_shape=(4,)),
            r"a final state of shape \[1, 4\], got",
        ),
        (lambda h, c: c.attention(**h, windw=2), "unexpected keyword argument 'windw'"),
        (lambda h, c: seqmix.layers.RotaryEmbedding(16)(h["q"], c), "with 16 or more channels"),
    ],
)
@pytest.mark.parametrize("is_cached", [False, True])
def test_misuse_of_a_part_is_explained(mix, message, is_cached):
    layer = make_layer(with_mix(mix))
    with pytest.raises((TypeError, ValueError), match=message):
        layer(noise(1, 3, HIDDEN, like=layer), cache=layer.new_cache(1) if is_cached else None)
