"""What every rank runs, on gloo and on NCCL alike."""

import contextlib
import copy
import functools
import io
import re

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import seqmix
from seqmix.cli import main
from seqmix.distributed import context_parallel
from tests.layers.support import assert_same, set_decay


@functools.cache
def mesh_of(device, context_size):
    shape = (dist.get_world_size() // context_size, context_size)
    return init_device_mesh(device, shape, mesh_dim_names=("data", "context"))


def check_model(
    layers,
    wrapper,
    context_size=None,
    *,
    device="cpu",
    bf16=False,
    meta=False,
    recompute=False,
    compiled=False,
    packed=False,
    heads=(4, 4),
    shape=(4, 72),
):
    """The logits, the loss and every gradient are those of one process.

    `wrapper` is "ddp", "fsdp" (sharded over all ranks) or "hybrid" (sharded along the mesh's second axis).
    In bf16 both sides round alike but for the order of sums, so they agree to a few roundings.
    """
    torch.manual_seed(0)
    config = seqmix.HybridConfig(
        vocab_size=11,
        hidden_size=heads[0] * heads[1],
        num_heads=heads[0],
        num_layers=len(layers),
        layer_types=layers,
    )
    whole = seqmix.HybridLM(config).to(device, torch.float32 if bf16 else torch.float64)
    set_decay(whole, 0.01)
    ids, targets = torch.randint(11, (2, *shape)).to(device)
    keywords = {"cu_seqlens": torch.tensor([0, 3, shape[1] - 2], device=device)} if packed else {}

    mesh = mesh_of(device, context_size or 1)
    model = copy.deepcopy(whole).to("meta" if meta else device)
    if context_size:
        context_parallel(model, mesh.get_group("context"))
    for index, block in enumerate(model.layers):
        if recompute:
            model.layers[index] = block = checkpoint_wrapper(block)
        if compiled:
            torch.compiler.reset()
            model.layers[index] = torch.compile(block, fullgraph=True, backend="aot_eager")
    if wrapper != "ddp":
        over = mesh if wrapper == "hybrid" else mesh_of(device, 1)["data"]
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if bf16 else MixedPrecisionPolicy()
        for module in (*model.layers, model):
            fully_shard(module, mesh=over, mp_policy=policy)
    if meta:
        _materialise(model, whole, device)
    exempt = [[hasattr(p, "_no_weight_decay") for p in m.parameters()] for m in (model, whole)]
    assert exempt[0] == exempt[1]

    def own(x):
        rows = x.chunk(mesh.size(0))[mesh.get_local_rank("data")]
        return rows.chunk(mesh.size(1), dim=1)[mesh.get_local_rank("context")]

    autocast = bf16 and wrapper == "ddp"
    if bf16 and not autocast:
        whole.bfloat16()
    runner = DistributedDataParallel(model) if wrapper == "ddp" else model
    actual = _step(runner, own(ids), own(targets), autocast, keywords)
    expected = _step(whole, ids, targets, autocast, keywords)
    dist.all_reduce(actual["loss"])
    actual["loss"] /= dist.get_world_size()
    expected["output"] = own(expected["output"])
    for (name, plain), spread in zip(whole.named_parameters(), model.parameters(), strict=True):
        expected[name] = plain.grad
        actual[name] = spread.grad if wrapper == "ddp" else spread.grad.full_tensor()
    assert_same(actual, expected, 2**-6 if bf16 else 1e-9)


def _materialise(model, whole, device):
    """`reset_parameters` must fill every shard. The weights to compare with are loaded afterwards."""
    model.to_empty(device=device)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(float("nan"))
    model.reset_parameters()
    for name, parameter in model.named_parameters():
        assert getattr(parameter, "to_local", parameter.detach)().isfinite().all(), name
    set_model_state_dict(model, whole.state_dict(), options=StateDictOptions(full_state_dict=True))


def _step(model, ids, targets, autocast, keywords):
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=autocast):
        logits = model(ids, **keywords)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    loss = F.cross_entropy(wide.flatten(0, 1), targets.flatten())
    loss.backward()
    return {"output": logits.detach(), "loss": loss.detach().clone()}


def command(*arguments):
    """Run `seqmix`, and return its status with all that it printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        return main([word for part in arguments for word in _words(part)]), printed.getvalue()


def _words(part):
    return part.split() if isinstance(part, str) else [str(part)]


def train(text, out, flags):
    """Run `seqmix train`. Return the losses that it printed, by step, and the held-out one as "end"."""
    status, printed = command("train --text", text, "--out", out, flags)
    assert status == 0, printed
    return losses_in(printed)


def losses_in(printed):
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d+), loss (\S+)", printed)}
    if held_out := re.search(r"held-out loss: +(\S+)", printed):
        losses["end"] = float(held_out[1])
    return losses
