"""`seqmix generate`: continue a prompt with a saved byte-level model."""

import os
from pathlib import Path

import torch

from seqmix.models import HybridLM
from seqmix.models.generation import Sampler
from seqmix.training.command import CommandError, blaming, describe_backends, pick_device
from seqmix.training.corpus import VOCAB_SIZE
from seqmix.training.sampling import print_continuation


def run(
    *,
    folder: Path,
    prompt: str,
    max_new_tokens: int,
    temperature: float,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    device: str | None,
) -> None:
    if not prompt:
        raise CommandError("--prompt is empty; the model needs at least one character to continue")
    with blaming("--device"):
        target = pick_device(device)
    generator = torch.Generator(target)
    generator.manual_seed(generator.seed() if seed is None else seed)
    with blaming("sampling"):
        sampler = Sampler(temperature, top_k, top_p, generator)
    with blaming("DIR"):
        model = HybridLM.load(folder)
        describe_backends(model, target)
    if model.config.vocab_size != VOCAB_SIZE:
        raise CommandError(
            f"{folder} has a vocabulary of {model.config.vocab_size}, and this command reads and writes "
            f"bytes, which needs {VOCAB_SIZE}; call HybridLM.generate with your own tokenizer"
        )
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise CommandError(f"{folder} has weights that are not finite")
    try:
        # Bytes of the argument that were not text in the locale's encoding reach the model as they came.
        text = prompt.encode(errors="surrogateescape" if os.name == "posix" else "replace")
        print_continuation(model.to(target), text, max_new_tokens, sampler)
    except torch.OutOfMemoryError as error:
        raise CommandError(f"{target} ran out of memory; lower --max-new-tokens") from error
