"""`seqmix train`: check all that can fail, train a model, report, save and show a sample."""

import json
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import torch
from torch import nn

from seqmix.cli.console import DEFAULT_TEMPERATURE, Console, print_continuation
from seqmix.cli.flags import (
    AnyPath,
    Count,
    Folder,
    ModelName,
    Rate,
    RunFlags,
    blaming,
    by_device,
    default,
    flat,
    within_memory,
)
from seqmix.distributed.ranks import Ranks, is_launched, joined, own_device
from seqmix.integrations.tokenizer import END_OF_DOCUMENT, Tokenizer
from seqmix.layers import SequenceMixer
from seqmix.models import HybridConfig, HybridLM
from seqmix.models.generation import Sampler
from seqmix.models.pattern import parse_pattern
from seqmix.training import loop
from seqmix.training.corpus import Corpus
from seqmix.training.devices import check_training_fits, describe_backends, pick_device
from seqmix.training.folder import DEFAULT_OUT, RunFolder, claim, default_folders, run_to_resume, written_in
from seqmix.training.sizes import CPU_SIZES, GPU_SIZES, Sizes, choose_sizes, read_model_options
from seqmix.training.text import Text, read_standard_library, read_text, scratch_file
from seqmix.training.vocabulary import Bytes, Vocabulary, check_no_tokenizer, tokenized

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_LAYERS = "gated_deltanet,path,deltanet,path_fox"
_PROMPT_TOKENS, _SAMPLE_TOKENS = 16, 200
_sized = partial(by_device, CPU_SIZES, GPU_SIZES)


@dataclass(frozen=True, kw_only=True)
class Train(RunFlags):
    """Train a language model and save it; without --text, on Python's standard library."""

    layers: Annotated[str | None, default(_LAYERS)] = None
    """Layer types that repeat to fill the model, such as "gated_deltanet*3,path_fox".
    `seqmix.layer_types()` lists them."""
    config: AnyPath | None = None
    """A JSON or TOML file of HybridConfig's arguments, such as each layer's options. Flags override it."""
    tokenizer: Annotated[ModelName | None, default("bytes")] = None
    """A transformers tokenizer's name or folder."""
    pack: bool = False
    """Treat each file or record as a document, which sees no other."""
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
    """Tokens a sequence."""
    batch_size: Annotated[Count | None, _sized("batch_size")] = None
    """Sequences a step, over all processes."""
    lr: Annotated[Rate | None, _sized("lr")] = None
    """Peak learning rate."""
    grad_accum: Count = 1
    """Split each step's batch into this many passes, to save memory."""
    compile: bool = False
    """Compile each block with torch.compile."""
    eval_every: Annotated[Count | None, default("only at the end")] = None
    """Steps between measurements of the held-out loss."""
    tensorboard: bool = False
    """Write metrics into the folder `tensorboard` in --out."""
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
        if self.tensorboard and not find_spec("tensorboard"):
            raise ImportError('--tensorboard needs an extra: pip install "seqmix[tensorboard]"')
        vocabulary = self._vocabulary()
        config, sizes, settings = self._describe(device, vocabulary)
        backends = self._try_layers(config, device)

        with ExitStack() as stack, within_memory("--batch-size or --seq-len"):
            with blaming("--context-parallel" if self.context_parallel else "the launcher"):
                ranks = stack.enter_context(joined(device, self.context_parallel))
            _check_division(ranks, sizes, self.grad_accum)
            tokens = sizes.batch_size * sizes.seq_len // (ranks.size * self.grad_accum)
            check_training_fits(config, device, tokens=tokens, shards=ranks.size if self.shard else 1)
            folder = self._claim(stack, ranks, self.out) if self.out else None
            source, corpus = self._read(stack, vocabulary, sizes.seq_len)
            settings |= {"text": source.digest, "tokens": self.tokenizer and corpus.digest()}
            if not ranks.agree((settings, self.grad_accum, self.eval_every)):
                raise ValueError("the ranks have different flags or text; give every machine the same")
            folder = folder or self._claim(stack, ranks, self._default_out(ranks, settings))
            if folder.start:
                folder.start.check_same_run(settings)

            model = self._build(config)
            if self.compile:
                stack.enter_context(loop.compiled(model))
            with blaming("--context-parallel"):
                spread = ranks.spread(model, self.shard, loop.compute_dtype(device))
            with blaming("--out"):
                folder.save_vocabulary(vocabulary)
            plan = loop.Plan(sizes.steps, sizes.batch_size, sizes.lr, self.seed, self.checkpoint_every)
            plan = replace(plan, micro_batches=self.grad_accum, eval_every=self.eval_every)
            console = Console(is_silent=not ranks.is_leader)
            console.text(source, corpus, "your text" if self.text else "the Python standard library")
            console.say("pattern", self.layers or settings["layers"])
            _say_plan(console, model, plan, corpus)
            console.machine(ranks, loop.compute_dtype(device), backends, shard=self.shard)
            console.output(folder, self.resume)
            metrics = stack.enter_context(folder.metrics()) if self.tensorboard and ranks.is_leader else None
            with folder.naming_what_is_kept("--lr"):
                _train_and_save(spread, config, settings, corpus, plan, folder, console, metrics)
        if not ranks.is_grouped:  # a model that is spread over ranks may not fit on one
            _sample(console, model, vocabulary, corpus, self.seed)

    def _vocabulary(self) -> Vocabulary:
        with blaming("--tokenizer"):
            vocabulary = Tokenizer(self.tokenizer) if self.tokenizer else Bytes()
        if self.pack and vocabulary.separator is None:
            raise ValueError(f"--pack ends each document with the eos_token, and {self.tokenizer} has none")
        return vocabulary

    def _describe(
        self, device: torch.device, vocabulary: Vocabulary
    ) -> tuple[HybridConfig, Sizes, dict[str, Any]]:
        """The model, the sizes, and the settings that a resumed run must share. A flag left out is None."""
        with blaming("--config"):
            described = read_model_options(self.config) if self.config else {}
        with blaming("--layers" if self.layers is not None else "--config"):
            pattern = described.get("layer_types", _LAYERS) if self.layers is None else self.layers
            types = [spec["type"] for spec in parse_pattern(pattern)]
        flags = {name: value for name, value in vars(self).items() if value is not None}
        sizes = choose_sizes(device, len(types), described | flags)
        options = {"vocab_size": vocabulary.size, **described, "layer_types": pattern}
        options |= {name: getattr(sizes, name) for name in ("hidden_size", "num_heads", "num_layers")}
        with blaming("--config" if self.config else "the model"):
            config = HybridConfig(
                **options, extra={"eos_token_id": vocabulary.separator} if self.pack else {}
            )
        if config.vocab_size < vocabulary.size or (
            config.vocab_size > vocabulary.size and not self.tokenizer
        ):
            raise ValueError(
                f"--config: vocab_size is {config.vocab_size:,}, but "
                f"{self.tokenizer or 'without --tokenizer the text'} has {vocabulary.size:,} tokens"
            )
        settings = {**asdict(sizes), "layers": ",".join(types), "seed": self.seed, "pack": self.pack or None}
        return (
            config,
            sizes,
            settings | {"config": json.dumps(described, sort_keys=True) if described else None},
        )

    def _try_layers(self, config: HybridConfig, device: torch.device) -> str:
        """Build a layer of each kind without weights, to find mistakes at once. Return their backends."""
        specs = list({repr(spec): spec for spec in config.mixer_types}.values())
        flag = "--config" if self.config else "--layers"
        with blaming(flag), torch.device("meta"):
            model = self._build(replace(config, layer_types=specs, layer_options=None, num_layers=len(specs)))
        with blaming(flag if self.backend == "auto" else "--backend"):
            return describe_backends(model, device)

    def _default_out(self, ranks: Ranks, settings: Mapping[str, Any]) -> Path | None:
        """None stands for the next free folder."""
        if self.resume:
            return ranks.on_leader(lambda: run_to_resume(settings))
        return DEFAULT_OUT if self.overwrite else None

    def _claim(self, stack: ExitStack, ranks: Ranks, out: Path | None) -> RunFolder:
        with blaming("--out"):
            if out and not self.tokenizer:
                check_no_tokenizer(out)
            claiming = claim(out, ranks, command="train", resume=self.resume, overwrite=self.overwrite)
            return stack.enter_context(claiming)

    def _read(self, stack: ExitStack, vocabulary: Vocabulary, seq_len: int) -> tuple[Text, Corpus]:
        outputs = [path for run in (self.out, *default_folders()) if run for path in written_in(run)]
        end = END_OF_DOCUMENT if self.pack else b""
        with blaming("--text"):
            copy, tokens = (stack.enter_context(scratch_file()) for _ in range(2))
            if self.text:
                source = read_text(flat(self.text), copy, self.text_field, outputs, end=end)
            else:
                source = read_standard_library(copy, end=end)
            return source, tokenized(copy, tokens, vocabulary, seq_len, pack=self.pack)

    def _build(self, config: HybridConfig) -> HybridLM:
        """A run builds on the CPU, so that the seed gives the same weights on any devices.

        The backend stays out of the config, so that the saved model runs on any device too.
        """
        torch.manual_seed(self.seed)
        model = HybridLM(config)
        for layer in model.modules():
            if isinstance(layer, SequenceMixer) and self.backend != "auto":
                layer.backend = self.backend
        return model


def _check_division(ranks: Ranks, sizes: Sizes, micro_batches: int) -> None:
    if sizes.batch_size % ranks.data_size:
        raise ValueError(
            f"--batch-size must be a multiple of {ranks.data_size}, the number of processes divided by "
            f"--context-parallel, got {sizes.batch_size}"
        )
    if (rows := sizes.batch_size // ranks.data_size) % micro_batches:
        raise ValueError(
            f"--grad-accum must divide the {rows} sequences of a process's batch, got {micro_batches}"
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
    metrics: "SummaryWriter | None",
) -> None:
    ranks, done = folder.ranks, folder.start.step if folder.start else 0
    optimizer = loop.make_optimizer(model, plan.lr, fused=ranks.device.type in ("cpu", "cuda"))
    if folder.start:
        folder.start.restore(model, optimizer)

    def save(step: int) -> None:
        if metrics:
            metrics.flush()  # A resumed run does not write these steps again.
        folder.save_checkpoint(step, model, optimizer, config=config, settings=settings)

    def checkpoint(step: int, loss: float) -> None:
        save(step)
        console.say("checkpoint", f"step {step:,}, loss {loss:.4f}")

    def record(step: int, values: Mapping[str, float]) -> None:
        if metrics:
            for name, value in values.items():
                metrics.add_scalar(name, value, step)
        if "held_out_loss" in values and step < plan.steps:
            console.say("evaluation", f"step {step:,}, {_in_units(values['held_out_loss'], corpus)}")

    speed = None
    if done < plan.steps:
        with console.progress(plan, done) as progress:
            speed = loop.train(
                model,
                optimizer,
                corpus,
                plan,
                ranks,
                done=done,
                checkpoint=checkpoint,
                progress=progress,
                record=record,
            )
    loss = loop.held_out_loss(model, corpus, plan.batch_size // plan.micro_batches, ranks)
    console.say("held-out loss", _in_units(loss, corpus))
    if speed is not None:
        console.say("speed", f"{speed:,.0f} tokens a second")
        record(plan.steps, {"held_out_loss": loss})
        save(plan.steps)  # before the model, which is known as this run's by being equal to it
    folder.save_model(config, ranks.whole_weights(model))
    console.say("saved", str(folder.path))


def _in_units(loss: float, corpus: Corpus) -> str:
    if corpus.unit == "bytes":
        return f"{loss:.4f} nats a byte, {loss / math.log(2):.4f} bits a byte"
    return f"{loss:.4f} nats a token, perplexity {loop.perplexity(loss):,.3f}"


def _say_plan(console: Console, model: HybridLM, plan: loop.Plan, corpus: Corpus) -> None:
    config, parameters = model.config, sum(parameter.numel() for parameter in model.parameters())
    shape = f"{config.num_layers} layers, hidden size {config.hidden_size}, {config.num_heads} heads"
    console.say("model", f"{shape}, {parameters:,} parameters")
    passes = plan.steps * plan.batch_size * corpus.seq_len / corpus.train_size
    steps = f"{plan.steps:,} steps of {plan.batch_size} x {corpus.seq_len} {corpus.unit}"
    console.say("plan", f"{steps}, {passes:,.3f} passes over the text")


def _sample(console: Console, model: HybridLM, vocabulary: Vocabulary, corpus: Corpus, seed: int) -> None:
    first, *rest = corpus.held_out[0, :_PROMPT_TOKENS].tolist()
    prompt = [first, *takewhile(lambda token: token != vocabulary.separator, rest)]
    console.say("sample", f"{len(prompt)} held-out {corpus.unit}, and {_SAMPLE_TOKENS} from the model")
    generator = torch.Generator(model.lm_head.weight.device).manual_seed(seed)
    sampler = Sampler(DEFAULT_TEMPERATURE, generator=generator)
    with torch.compiler.set_stance("force_eager"):
        print_continuation(model, vocabulary, prompt, _SAMPLE_TOKENS, sampler)
