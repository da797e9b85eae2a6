"""The loss that holds no full logits, and the parameters that weight decay spares."""

import pytest
import torch
import torch.nn.functional as F

import seqmix
from benchmarks import loss as benchmark
from benchmarks.harness import results
from seqmix.models import loss
from tests.models.support import LogitRows, make_model

VOCAB, CHUNK = 500, 20
IDS, TARGETS = torch.randint(VOCAB, (2, 2, 33), generator=torch.Generator().manual_seed(0))
TARGETS[0, 3:9] = -100


@pytest.fixture(params=["fused", "older torch"])
def chunked(request, monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", CHUNK * VOCAB)
    if request.param == "older torch":
        monkeypatch.delattr(F, "linear_cross_entropy", raising=False)
    elif not hasattr(F, "linear_cross_entropy"):
        pytest.skip("needs torch 2.13")


def from_logits(model, ids=IDS, targets=TARGETS):
    logits = model(ids)
    return F.cross_entropy(logits.mT.to(model.lm_head.weight.dtype), targets, reduction="none")


def with_gradients(model, losses):
    weights = torch.linspace(0, 1, losses.shape[1], device=losses.device)
    return losses, *torch.autograd.grad((losses * weights).sum(), list(model.parameters()))


@pytest.mark.parametrize("tied", [False, True])
def test_losses_and_gradients_are_those_of_the_logits_which_are_never_whole(tied, chunked):
    model = make_model(vocab_size=VOCAB, tie_word_embeddings=tied).double()
    with LogitRows(VOCAB) as whole:
        expected = with_gradients(model, from_logits(model))
    with LogitRows(VOCAB) as held:
        actual = with_gradients(model, model(IDS, targets=TARGETS))
    torch.testing.assert_close(actual, expected)
    assert held.most <= CHUNK < whole.most


def test_autocast_costs_no_more_than_twice_the_error_of_the_logits(chunked, device):
    model, ids, targets = make_model("nope", vocab_size=VOCAB).to(device), IDS.to(device), TARGETS.to(device)
    exact = with_gradients(model, from_logits(model, ids, targets))
    with torch.autocast(device.type, torch.bfloat16):
        plain, fused = from_logits(model, ids, targets), model(ids, targets=targets)
    assert fused.dtype == torch.float32
    torch.testing.assert_close(fused, exact[0], rtol=2**-7, atol=0)
    for x, y, z in list(zip(*(with_gradients(model, each) for each in (fused, plain)), exact, strict=True))[
        1:
    ]:
        assert (x - z).norm() <= 2 * (y - z).norm()


def test_a_hook_on_the_output_layer_counts(chunked):
    model = make_model("nope", vocab_size=VOCAB)
    model.lm_head.register_forward_hook(lambda module, x, logits: logits.tanh())
    torch.testing.assert_close(model(IDS, targets=TARGETS), from_logits(model))


def test_padding_has_no_loss_whatever_its_targets():
    model, mask = make_model("nope", vocab_size=VOCAB), torch.arange(33).expand(2, 33) >= 5
    losses = model(IDS, targets=TARGETS.where(mask, 10**6).int(), attention_mask=mask)
    torch.testing.assert_close(losses, F.pad(from_logits(model, IDS[:, 5:], TARGETS[:, 5:]), (5, 0)))
    losses = model(IDS[1:], targets=TARGETS[1:], cu_seqlens=torch.tensor([0, 30]))
    torch.testing.assert_close(losses, F.pad(from_logits(model, IDS[1:, :30], TARGETS[1:, :30]), (0, 3)))


def test_targets_of_another_shape_are_refused():
    with pytest.raises(ValueError, match="targets must have shape"):
        make_model("nope", vocab_size=VOCAB)(IDS, targets=TARGETS[:, 1:])


def test_param_groups_spare_vectors_and_marked_matrices():
    model = make_model("gated_deltanet,path_fox", tie_word_embeddings=True)
    model.layers[1].mixer.o_proj.weight._no_weight_decay = True
    before = {name: x.detach().add_(1).clone() for name, x in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    torch.optim.AdamW(seqmix.param_groups(model, 0.5), lr=0.1).step()
    for name, x in model.named_parameters():
        is_spared = name.endswith(("norm.weight", "bias", "A_log", "1.mixer.o_proj.weight"))
        torch.testing.assert_close(x, before[name] * (1 if is_spared else 0.95), msg=name)
    with pytest.raises(ValueError, match="weight_decay must be 0 or more, got -1"):
        seqmix.param_groups(model, -1)


def test_the_benchmark_records_both_ways_and_fails_if_they_disagree(chunked, tmp_path, monkeypatch):
    flags = f"--vocab {VOCAB} --hidden-size 16 --batch 2 --length 33 --device cpu --out".split()
    flags.append(str(tmp_path / "run.json"))
    assert benchmark.main(flags) == 0
    assert list(results.load(tmp_path / "run.json")["ways"]) == ["full_logits", "fused"]
    monkeypatch.setattr("seqmix.models.hybrid.token_losses", lambda *given: 1.1 * loss.token_losses(*given))
    assert benchmark.main(flags) == 1
