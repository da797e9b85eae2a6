"""`seqmix generate`."""

from dataclasses import dataclass
from typing import Annotated

import torch
from tyro.conf import Positional

from seqmix.cli.console import DEFAULT_TEMPERATURE, print_continuation
from seqmix.cli.flags import (
    Count,
    Device,
    Folder,
    Imports,
    Number,
    Whole,
    blaming,
    default,
    within_memory,
)
from seqmix.models.generation import Sampler
from seqmix.training import saved
from seqmix.training.devices import describe_backends, pick_device
from seqmix.training.vocabulary import saved_vocabulary


@dataclass(frozen=True, kw_only=True)
class Generate:
    """Continue a prompt with a saved model."""

    folder: Positional[Folder]
    """A folder that train, convert or HybridLM.save wrote."""
    prompt: str
    """The text to continue."""
    max_new_tokens: Whole = 500
    """Tokens to add."""
    temperature: Number = DEFAULT_TEMPERATURE
    """0 takes the likeliest token."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens."""
    top_p: Number | None = None
    """Sample from the fewest tokens that hold this probability."""
    seed: Annotated[Whole | None, default("a new one each run")] = None
    """To repeat a sample."""
    imports: Imports = ()
    device: Device = None

    def run(self) -> None:
        if not self.prompt:
            raise ValueError("--prompt is empty; the model needs at least one character to continue")
        with blaming("--device"):
            target = pick_device(self.device)
        generator = torch.Generator(target)
        generator.manual_seed(generator.seed() if self.seed is None else self.seed)
        with blaming("sampling"):
            sampler = Sampler(self.temperature, self.top_k, self.top_p, generator)
        with blaming("DIR"):
            model = saved.load(self.folder)
            describe_backends(model, target)
            vocabulary = saved_vocabulary(self.folder, model.config.vocab_size)
        with blaming("--prompt"):
            tokens = vocabulary.encode(self.prompt)
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise ValueError(f"{self.folder} has weights that are not finite")
        with within_memory("--max-new-tokens"):
            print_continuation(model.to(target), vocabulary, tokens, self.max_new_tokens, sampler)
