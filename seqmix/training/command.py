"""`seqmix train`: check all that can fail, train a byte-level model, report, save and show a sample."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from seqmix.layers import SequenceMixer
from seqmix.models import HybridConfig, HybridLM, storage
from seqmix.models.generation import Sampler
from seqmix.models.pattern import parse_pattern
from seqmix.ops.backends import resolve_backend
from seqmix.training import loop, sampling
from seqmix.training.corpus import VOCAB_SIZE, Corpus
from seqmix.training.text import Text, read_standard_library, read_text

DEFAULT_LAYERS = "gated_deltanet,path,deltanet,path_fox"

_PROMPT_BYTES, _SAMPLE_BYTES = 16, 200


@dataclass(frozen=True)
class Sizes:
    """The settings whose defaults depend on the device."""

    hidden_size: int
    num_heads: int
    num_layers: int
    seq_len: int
    batch_size: int
    steps: int
    lr: float


CPU_SIZES = Sizes(hidden_size=128, num_heads=2, num_layers=4, seq_len=128, batch_size=8, steps=500, lr=4e-3)
GPU_SIZES = Sizes(hidden_size=384, num_heads=6, num_layers=8, seq_len=512, batch_size=32, steps=800, lr=2e-3)


class CommandError(Exception):
    """A failure that the user can put right; its message is all they need."""


def run(
    *,
    layers: str,
    text: Sequence[Path] | None,
    out: Path,
    device: str | None,
    backend: str,
    seed: int,
    **given: Any,
) -> None:
    """Run the command. `given` holds fields of `Sizes`, with None for the device's default."""
    with blaming("--device"):
        target = pick_device(device)
    with blaming("--layers"):
        types = [spec["type"] for spec in parse_pattern(layers)]
    sizes = choose_sizes(target, len(types), given)
    with blaming("--out"):
        storage.check_destination(out)
    with blaming("--text"):
        source = read_text(text) if text else read_standard_library()
        corpus = Corpus.split(source.data, sizes.seq_len)
    config = HybridConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=sizes.hidden_size,
        num_heads=sizes.num_heads,
        num_layers=sizes.num_layers,
        layer_types=layers,
        layer_options={name: {"backend": backend} for name in types},
    )
    torch.manual_seed(seed)
    model = HybridLM(config)
    with blaming("--backend"):
        backends = describe_backends(model, target)

    _report_text(source, corpus, "your text" if text else "the Python standard library")
    _report_plan(model, layers, sizes, corpus)
    _say("device", f"{device_name(target)}, {str(loop.compute_dtype(target)).removeprefix('torch.')}")
    _say("backend", backends)
    _say("output", f"{out}{', replacing the model saved there' if storage.holds_model(out) else ''}")

    try:
        model, corpus = model.to(target), corpus.to(target)
        speed = loop.train(
            model, corpus, steps=sizes.steps, batch_size=sizes.batch_size, lr=sizes.lr, seed=seed
        )
        loss = loop.held_out_loss(model, corpus, sizes.batch_size)
    except FloatingPointError as error:
        raise CommandError(f"{error}. Nothing was saved.") from error
    except torch.OutOfMemoryError as error:
        raise CommandError(f"{target} ran out of memory; lower --batch-size or --seq-len") from error
    _say("held-out loss", f"{loss:.4f} nats a byte, {loss / math.log(2):.4f} bits a byte")
    _say("speed", f"{speed:,.0f} tokens a second")
    with blaming("--out"):
        model.save(out)
    _say("saved", str(out))

    prompt = bytes(corpus.held_out[0, :_PROMPT_BYTES].tolist())
    _say("sample", f"{len(prompt)} held-out bytes, and {_SAMPLE_BYTES} from the model")
    sampler = Sampler(sampling.DEFAULT_TEMPERATURE, generator=torch.Generator(target).manual_seed(seed))
    sampling.print_continuation(model, prompt, _SAMPLE_BYTES, sampler)


def pick_device(name: str | None) -> torch.device:
    """Return the device called `name` if this machine has it. By default, a CUDA GPU or else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        present += [
            accelerator.type,
            *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())),
        ]
    if name not in present:
        raise ValueError(f"there is no device {name!r} here; choose from {', '.join(present)}")
    return torch.device(name)


def choose_sizes(device: torch.device, pattern_length: int, given: dict[str, Any]) -> Sizes:
    """Fill in the sizes that were not given, so that they agree with those that were."""
    defaults = GPU_SIZES if device.type == "cuda" else CPU_SIZES
    sizes = replace(defaults, **{name: value for name, value in given.items() if value is not None})
    if given.get("num_layers") is None:
        sizes = replace(sizes, num_layers=math.ceil(sizes.num_layers / pattern_length) * pattern_length)
    if given.get("num_heads") is None:
        wanted = max(1, sizes.hidden_size * defaults.num_heads // defaults.hidden_size)
        sizes = replace(sizes, num_heads=max(n for n in range(1, wanted + 1) if sizes.hidden_size % n == 0))
    elif given.get("hidden_size") is None:
        sizes = replace(sizes, hidden_size=math.ceil(sizes.hidden_size / sizes.num_heads) * sizes.num_heads)
    if sizes.hidden_size % sizes.num_heads:
        raise CommandError(
            f"--num-heads must divide --hidden-size {sizes.hidden_size}, got {sizes.num_heads}"
        )
    if sizes.num_layers % pattern_length:
        raise CommandError(
            f"--num-layers must be a multiple of the {pattern_length} in --layers, got {sizes.num_layers}"
        )
    return sizes


@contextmanager
def blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise CommandError(f"{flag}: {error}") from error


def describe_backends(model: HybridLM, device: torch.device) -> str:
    """Name the backend of each op, or raise `ValueError` if a layer insists on one that cannot run."""
    dtype = loop.compute_dtype(device)
    by_op = {
        layer._op: resolve_backend(layer.backend, layer._op, device, dtype, layer.head_dim)
        for layer in model.modules()
        if isinstance(layer, SequenceMixer) and layer._op
    }
    if len(set(by_op.values())) == 1:
        return next(iter(by_op.values()))
    return ", ".join(f"{backend} for {op}" for op, backend in by_op.items())


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})" if device.type == "cpu" else str(device)


def _report_text(source: Text, corpus: Corpus, name: str) -> None:
    _say(
        "text",
        f"{name}, {source.num_files:,} file{'s' * (source.num_files > 1)}: "
        f"{len(corpus.train):,} bytes to train on, {corpus.held_out.numel():,} held out",
    )
    for reason in source.skipped[:3]:
        _say("skipped", reason)
    if len(source.skipped) > 3:
        _say("skipped", f"and {len(source.skipped) - 3:,} more")


def _report_plan(model: HybridLM, layers: str, sizes: Sizes, corpus: Corpus) -> None:
    parameters = sum(parameter.numel() for parameter in model.parameters())
    passes = sizes.steps * sizes.batch_size * sizes.seq_len / len(corpus.train)
    _say("pattern", layers)
    _say(
        "model",
        f"{sizes.num_layers} layers, hidden size {sizes.hidden_size}, {sizes.num_heads} heads, "
        f"{parameters:,} parameters",
    )
    _say(
        "plan",
        f"{sizes.steps:,} steps of {sizes.batch_size} x {sizes.seq_len} bytes, "
        f"{passes:,.3f} passes over the text",
    )


def _say(label: str, value: str) -> None:
    print(f"{label + ':':<15}{value}", flush=True)
