"""`seqmix generate`: continue a prompt with a saved model."""

from pathlib import Path

import torch

from seqmix.models import HybridLM
from seqmix.models.generation import Sampler
from seqmix.training.devices import describe_backends, pick_device
from seqmix.training.failures import CommandError, blaming
from seqmix.training.sampling import print_continuation
from seqmix.training.vocabulary import saved_vocabulary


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
        vocabulary = saved_vocabulary(folder, model.config.vocab_size)
    with blaming("--prompt"):
        tokens = vocabulary.encode(prompt)
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise CommandError(f"{folder} has weights that are not finite")
    try:
        print_continuation(model.to(target), vocabulary, tokens, max_new_tokens, sampler)
    except torch.OutOfMemoryError as error:
        raise CommandError(f"{target} ran out of memory; lower --max-new-tokens") from error
