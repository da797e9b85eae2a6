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
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import seqmix
from seqmix.cli import main
from seqmix.distributed import context_parallel, tensor_parallel
from tests.layers.support import CORE, assert_same, outcome, set_decay

ALL_TYPES = list(seqmix.layer_types())
EVERY_TYPE = [*CORE, "tape"]  # a model's layers: the second tape reads the stream of the first


@functools.cache
def mesh_of(device, context_size=1, tensor_size=1):
    shape = (dist.get_world_size() // (context_size * tensor_size), context_size, tensor_size)
    return init_device_mesh(device, shape, mesh_dim_names=("data", "context", "tensor"))


def whole_of(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def make_model(layers, heads=(4, 4), dtype=torch.float64, device="cpu", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": heads[0] * heads[1], "num_heads": heads[0], "num_layers": len(layers)}
    config = seqmix.HybridConfig(vocab_size=11, layer_types=list(layers), **sizes, **options)
    model = seqmix.HybridLM(config).to(device, dtype)
    set_decay(model, 0.01)
    for block in model.layers:
        block.mixer.train(not block.mixer.is_random)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".position_" in name and not parameter.any():  # At 0 they would hide a wrong side stream.
                parameter.normal_(std=0.2)
    return model


def sliced_outcome(layer, x, attention_mask=None, **keywords):
    """The `outcome` of a layer under context parallelism over all the ranks, put together again."""
    rank, size = dist.get_rank(), dist.get_world_size()
    if attention_mask is not None:
        keywords["attention_mask"] = attention_mask.chunk(size, dim=1)[rank]

    def in_place(x):
        """This rank's output among zeros, so that the ranks' outcomes sum to the whole."""
        y = layer(x.chunk(size, dim=1)[rank], **keywords)
        return torch.cat([y if other == rank else torch.zeros_like(y) for other in range(size)], dim=1)

    parts = outcome(layer, x, in_place)
    total = torch.cat([part.flatten() for part in parts.values()])
    dist.all_reduce(total)
    sums = total.split([part.numel() for part in parts.values()])
    return {name: flat.view(part.shape) for (name, part), flat in zip(parts.items(), sums, strict=True)}


def check_generation(layers, device="cpu", **options):
    """Under tensor parallelism every rank samples what the first would alone, whatever its own seed."""
    whole, rank, size = make_model(layers, device=device, **options), dist.get_rank(), dist.get_world_size()
    model = tensor_parallel(copy.deepcopy(whole), mesh_of(device, 1, size)["tensor"])
    prompts = torch.tensor([[1, 2, 3], [4, 5, 6]], device=device)
    sampling = {"max_new_tokens": 4, "temperature": 1.0, "attention_mask": prompts > 1}
    torch.manual_seed(0)
    expected = whole.generate(prompts, **sampling)
    torch.manual_seed(rank)
    assert torch.equal(model.generate(prompts, **sampling), expected)
    own = torch.Generator(device).manual_seed(rank)
    assert torch.equal(model.generate(prompts, generator=own, **sampling), expected)

    def after_rollback(twin):
        cache = twin.new_cache(2, max_rollback=1)
        twin(expected[:, :5], cache=cache)
        cache.rollback(1)
        return {"output": twin(expected[:, 4:], cache=cache)}

    assert_same(after_rollback(model), after_rollback(whole))


def check_model(
    layers,
    wrapper,
    context_size=None,
    tensor_size=None,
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

    `wrapper` is "ddp", "fsdp" (sharded over the data and context axes), "hybrid" (over the second) or None.
    In bf16 both sides round alike but for the order of sums, so they agree to a few roundings.
    """
    autocast = bf16 and wrapper in ("ddp", None)
    whole, ids, targets, keywords, expected = _alone(
        tuple(layers), device, bf16, autocast, packed, heads, shape
    )

    mesh = mesh_of(device, context_size or 1, tensor_size or 1)
    model = copy.deepcopy(whole).to("meta" if meta else device)
    if tensor_size:
        tensor_parallel(model, mesh["tensor"])
    if context_size:
        context_parallel(model, mesh.get_group("context"))
    for index, block in enumerate(model.layers):
        if recompute:
            model.layers[index] = block = checkpoint_wrapper(block)
        if compiled:
            torch.compiler.reset()
            model.layers[index] = torch.compile(block, fullgraph=True, backend="aot_eager")
    if wrapper in ("fsdp", "hybrid"):
        over = mesh["data", "context"] if wrapper == "hybrid" else mesh["data", "context"]._flatten()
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

    runner = DistributedDataParallel(model) if wrapper == "ddp" else model
    actual = _step(runner, own(ids), own(targets), autocast, keywords)
    dist.all_reduce(actual["loss"])
    actual["loss"] /= dist.get_world_size()
    for (name, _), spread in zip(whole.named_parameters(), model.parameters(), strict=True):
        actual[name] = whole_of(spread.grad)
    assert_same(actual, expected | {"output": own(expected["output"])}, 2**-6 if bf16 else 1e-9)


@functools.cache
def _alone(layers, device, bf16, autocast, packed, heads, shape):
    """A model, a batch, and what one process makes of them, which every layout is compared with."""
    whole = make_model(layers, heads, torch.float32 if bf16 else torch.float64, device)
    ids, targets = torch.randint(11, (2, *shape)).to(device)
    keywords = {"cu_seqlens": torch.tensor([0, 3, shape[1] - 2], device=device)} if packed else {}
    model = copy.deepcopy(whole).bfloat16() if bf16 and not autocast else copy.deepcopy(whole)
    expected = _step(model, ids, targets, autocast, keywords)
    return whole, ids, targets, keywords, expected | {name: p.grad for name, p in model.named_parameters()}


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
