"""Reading the modules' `shard_plan`s, and refusing what cannot be divided among the ranks."""

from collections.abc import Iterator, Mapping

from torch import nn

from seqmix.layers import SequenceMixer
from seqmix.layers.base import is_outdated
from seqmix.models.block import Block

STYLES = ("colwise", "rowwise", "replicate")


def layers_of(module: nn.Module) -> list[SequenceMixer]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    layers = [layer for layer in module.modules() if isinstance(layer, SequenceMixer)]
    if not layers:
        raise ValueError(f"module must hold a seqmix layer, and this {type(module).__name__} has none")
    return layers


def check_heads(layer: SequenceMixer, *, tensor_ranks: int, context_ranks: int) -> None:
    """Every rank must get whole heads, and so whole groups of them. Passing states divides none."""
    shares = {"tensor": tensor_ranks, "context": 1 if layer.passes_states else context_ranks}
    ranks = shares["tensor"] * shares["context"]
    for name, count in vars(layer).items():
        if name.endswith("_heads") and type(count) is int and count % ranks:
            kinds = " with ".join(f"{kind} parallelism over {n} ranks" for kind, n in shares.items() if n > 1)
            raise ValueError(
                f"{kinds} needs head counts that are multiples of {ranks}, "
                f"but {type(layer).__name__} has {name}={count}"
            )


def sharded_parts(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have a plan or need one: the layers, and the blocks' MLPs."""
    if hasattr(type(module), "shard_plan"):  # On the class, since wrappers pass attributes through.
        yield module
        return
    for name, child in module.named_children():
        parts = list(sharded_parts(child))
        is_needed = isinstance(module, Block) and name == "mlp" and any(True for _ in child.parameters())
        yield from parts or ([child] if is_needed else [])


def styles_of(part: nn.Module, ranks: int) -> dict[str, str]:
    """Map the name of each of `part`'s parameters to its style."""
    owner, plan = type(part).__name__, _plan_of(part)
    styles = {}
    for name, parameter in part.named_parameters(remove_duplicate=False):
        style = plan.get(name, plan.get(name.rpartition(".")[0]))
        if style not in STYLES:
            raise ValueError(
                f"{owner}.shard_plan must give {name} one of {', '.join(map(repr, STYLES))}, got {style!r}"
            )
        axis = sharded_axis(style, parameter.ndim)
        if axis is not None and (parameter.ndim == 0 or parameter.shape[axis] % ranks):
            raise ValueError(
                f"tensor parallelism over {ranks} ranks cannot divide {owner}'s {name}, "
                f"of shape {list(parameter.shape)}, along axis {axis}"
            )
        styles[name] = style
    return styles


def sharded_axis(style: str, ndim: int) -> int | None:
    """The bias of a `"rowwise"` module stays whole."""
    return {"colwise": 0, "rowwise": 1 if ndim > 1 else None, "replicate": None}[style]


def _plan_of(part: nn.Module) -> Mapping[str, str]:
    """A plan vouches for the code of its own class, and not for a subclass's."""
    plan, owner = getattr(part, "shard_plan", None), type(part).__name__
    if not plan:
        raise ValueError(f"tensor parallelism cannot shard {owner}, which has no shard_plan")
    methods = ("project_in", "project_out", "mix_stream") if isinstance(part, SequenceMixer) else ("forward",)
    if is_outdated(type(part), "shard_plan", *methods):
        raise ValueError(
            f"tensor parallelism cannot shard {owner}, which redefines {' or '.join(methods)} and so needs "
            "a shard_plan of its own"
        )
    return plan
