"""`seqmix train`: check all that can fail, train a byte-level model, report, save and show a sample."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from torch import nn

from seqmix.cli.console import DEFAULT_TEMPERATURE, Console, print_continuation
from seqmix.cli.flags import (
    Count,
    Folder,
    Rate,
    RunFlags,
    blaming,
    by_device,
    default,
    flat,
    within_memory,
)
from seqmix.distributed.ranks import Ranks, is_launched, joined, own_device
from seqmix.layers import SequenceMixer
from seqmix.models import HybridConfig, HybridLM
from seqmix.models.generation import Sampler
from seqmix.models.pattern import parse_pattern
from seqmix.training import loop
from seqmix.training.corpus import VOCAB_SIZE, Corpus
from seqmix.training.devices import check_training_fits, describe_backends, pick_device
from seqmix.training.folder import DEFAULT_OUT, RunFolder, claim, default_folders, run_to_resume, written_in
from seqmix.training.sizes import CPU_SIZES, GPU_SIZES, Sizes, choose_sizes
from seqmix.training.text import Text, read_standard_library, read_text, scratch_file
from seqmix.training.vocabulary import Bytes, check_no_tokenizer

_PROMPT_BYTES, _SAMPLE_BYTES = 16, 200
_sized = partial(by_device, CPU_SIZES, GPU_SIZES)


@dataclass(frozen=True, kw_only=True)
class Train(RunFlags):
    """Train a byte-level language model and save it; without --text, on Python's standard library."""

    layers: str = "gated_deltanet,path,deltanet,path_fox"
    """Layer types that repeat to fill the model, such as "gated_deltanet*3,path_fox".
    `seqmix.layer_types()` lists them."""
    out: Annotated[Folder | None, default("the first free of runs/model, runs/model-2, ...")] = None
    """Where to save."""
    backend: Literal["auto", "triton", "torch", "reference"] = "auto"
    """The implementation of the ops."""
    steps: Annotated[Count | None, _sized("steps")] = None
    """Optimiser steps."""
    hidden_size: Annotated[Count | None, _sized("hidden_size")] = None
    """Width of the model."""
    num_heads: Annotated[Count | None, _sized("num_heads")] = None
    """Heads a layer; the default follows --hidden-size."""
    num_layers: Annotated[Count | None, _sized("num_layers")] = None
    """Blocks; the default is rounded up to whole patterns."""
    seq_len: Annotated[Count | None, _sized("seq_len")] = None
    """Bytes a sequence."""
    batch_size: Annotated[Count | None, _sized("batch_size")] = None
    """Sequences a step, over all processes."""
    lr: Annotated[Rate | None, _sized("lr")] = None
    """Peak learning rate."""
    shard: bool = False
    """Under torchrun, shard the model and optimiser with FSDP2, in place of DDP."""
    context_parallel: Count | None = None
    """Under torchrun, spread each sequence over this many processes."""

    def run(self) -> None:
        if (self.shard or self.context_parallel) and not is_launched():
            flag = "--shard" if self.shard else "--context-parallel"
            raise ValueError(
                f"{flag} needs a launcher: torchrun --nproc-per-node N -m seqmix train {flag} ..."
            )
        with blaming("--device"):
            device = own_device(pick_device(self.device))
        with blaming("--layers"):
            types = [spec["type"] for spec in parse_pattern(self.layers)]
        sizes = choose_sizes(device, len(types), vars(self))
        shape = {name: getattr(sizes, name) for name in ("hidden_size", "num_heads", "num_layers")}
        config = HybridConfig(vocab_size=VOCAB_SIZE, layer_types=types, **shape)
        backends = self._try_layers(config, device)

        with ExitStack() as stack, within_memory("--batch-size or --seq-len"):
            with blaming("--context-parallel" if self.context_parallel else "the launcher"):
                ranks = stack.enter_context(joined(device, self.context_parallel))
            _check_division(ranks, sizes)
            tokens = sizes.batch_size * sizes.seq_len // ranks.size
            check_training_fits(config, device, tokens=tokens, shards=ranks.size if self.shard else 1)
            folder = self._claim(stack, ranks, self.out) if self.out else None
            source, corpus = self._read(stack, sizes.seq_len)
            settings = {**asdict(sizes), "layers": ",".join(types), "seed": self.seed, "text": source.digest}
            if not ranks.agree(settings):
                raise ValueError("the ranks have different flags or text; give every machine the same")
            folder = folder or self._claim(stack, ranks, self._default_out(ranks, settings))
            if folder.start:
                folder.start.check_same_run(settings)

            model = self._build(config)
            with blaming("--context-parallel"):
                spread = ranks.spread(model, self.shard, loop.compute_dtype(device))
            plan = loop.Plan(sizes.steps, sizes.batch_size, sizes.lr, self.seed, self.checkpoint_every)
            console = Console(is_silent=not ranks.is_leader)
            console.text(source, corpus, "your text" if self.text else "the Python standard library")
            console.say("pattern", self.layers)
            _say_plan(console, model, plan, corpus)
            console.machine(ranks, loop.compute_dtype(device), backends, shard=self.shard)
            console.output(folder, self.resume)
            with folder.naming_what_is_kept("--lr"):
                _train_and_save(spread, config, settings, corpus, plan, folder, console)
        if not ranks.is_grouped:  # a model that is spread over ranks may not fit on one
            _sample(console, model, corpus, self.seed)

    def _try_layers(self, config: HybridConfig, device: torch.device) -> str:
        """Build a layer of each type without weights, to find mistakes at once. Return their backends."""
        types = list(dict.fromkeys(spec["type"] for spec in config.mixer_types))
        with blaming("--layers"), torch.device("meta"):
            model = self._build(replace(config, layer_types=types, num_layers=len(types)))
        with blaming("--layers" if self.backend == "auto" else "--backend"):
            return describe_backends(model, device)

    def _default_out(self, ranks: Ranks, settings: Mapping[str, Any]) -> Path | None:
        """None stands for the next free folder."""
        if self.resume:
            return ranks.on_leader(lambda: run_to_resume(settings))
        return DEFAULT_OUT if self.overwrite else None

    def _claim(self, stack: ExitStack, ranks: Ranks, out: Path | None) -> RunFolder:
        with blaming("--out"):
            if out:
                check_no_tokenizer(out)
            claiming = claim(out, ranks, command="train", resume=self.resume, overwrite=self.overwrite)
            return stack.enter_context(claiming)

    def _read(self, stack: ExitStack, seq_len: int) -> tuple[Text, Corpus]:
        outputs = [path for run in (self.out, *default_folders()) if run for path in written_in(run)]
        with blaming("--text"):
            copy = stack.enter_context(scratch_file())
            if self.text:
                return read_text(flat(self.text), copy, self.text_field, outputs), Corpus(copy, seq_len)
            return read_standard_library(copy), Corpus(copy, seq_len)

    def _build(self, config: HybridConfig) -> HybridLM:
        """A run builds on the CPU, so that the seed gives the same weights on any devices.

        The backend stays out of the config, so that the saved model runs on any device too.
        """
        torch.manual_seed(self.seed)
        model = HybridLM(config)
        for layer in model.modules():
            if isinstance(layer, SequenceMixer):
                layer.backend = self.backend
        return model


def _check_division(ranks: Ranks, sizes: Sizes) -> None:
    if sizes.batch_size % ranks.data_size:
        raise ValueError(
            f"--batch-size must be a multiple of {ranks.data_size}, the number of processes divided by "
            f"--context-parallel, got {sizes.batch_size}"
        )
    if sizes.seq_len % ranks.context_size:
        raise ValueError(
            f"--seq-len must be a multiple of --context-parallel {ranks.context_size}, got {sizes.seq_len}"
        )


def _train_and_save(
    model: nn.Module,
    config: HybridConfig,
    settings: Mapping[str, Any],
    corpus: Corpus,
    plan: loop.Plan,
    folder: RunFolder,
    console: Console,
) -> None:
    ranks, done = folder.ranks, folder.start.step if folder.start else 0
    optimizer = loop.make_optimizer(model, plan.lr, fused=ranks.device.type in ("cpu", "cuda"))
    if folder.start:
        folder.start.restore(model, optimizer)
    save = partial(folder.save_checkpoint, model=model, optimizer=optimizer, config=config, settings=settings)

    def checkpoint(step: int, loss: float) -> None:
        save(step)
        console.say("checkpoint", f"step {step:,}, loss {loss:.4f}")

    speed = None
    if done < plan.steps:
        with console.progress(plan, done) as progress:
            speed = loop.train(
                model, optimizer, corpus, plan, ranks, done=done, checkpoint=checkpoint, progress=progress
            )
    loss = loop.held_out_loss(model, corpus, plan.batch_size, ranks)
    console.say("held-out loss", f"{loss:.4f} nats a byte, {loss / math.log(2):.4f} bits a byte")
    if speed is not None:
        console.say("speed", f"{speed:,.0f} tokens a second")
        save(plan.steps)  # before the model, which is known as this run's by being equal to it
    folder.save_model(config, ranks.whole_weights(model))
    console.say("saved", str(folder.path))


def _say_plan(console: Console, model: HybridLM, plan: loop.Plan, corpus: Corpus) -> None:
    config, parameters = model.config, sum(parameter.numel() for parameter in model.parameters())
    shape = f"{config.num_layers} layers, hidden size {config.hidden_size}, {config.num_heads} heads"
    console.say("model", f"{shape}, {parameters:,} parameters")
    passes = plan.steps * plan.batch_size * corpus.seq_len / corpus.train_size
    steps = f"{plan.steps:,} steps of {plan.batch_size} x {corpus.seq_len} bytes"
    console.say("plan", f"{steps}, {passes:,.3f} passes over the text")


def _sample(console: Console, model: HybridLM, corpus: Corpus, seed: int) -> None:
    prompt = corpus.held_out[0, :_PROMPT_BYTES].tolist()
    console.say("sample", f"{len(prompt)} held-out bytes, and {_SAMPLE_BYTES} from the model")
    generator = torch.Generator(model.lm_head.weight.device).manual_seed(seed)
    print_continuation(
        model, Bytes(), prompt, _SAMPLE_BYTES, Sampler(DEFAULT_TEMPERATURE, generator=generator)
    )
