"""Reading a transformers checkpoint whole, or saying what is wrong with it."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from seqmix.integrations.extras import import_transformers
from seqmix.integrations.families import FAMILIES, check_option
from seqmix.models.config import MODEL_TYPE, SWAPPED_TYPE, loader_advice
from seqmix.models.limits import checked_size

Source = str | os.PathLike[str]

_FOR_IMAGES = ("vision_tower.", "multi_modal_projector.")
_NOT_FOUND = "there is no folder {}, and no model of that name could be read from the Hugging Face Hub"


def read_config(source: Source, model_types: Collection[str]) -> Any:
    """The parsed config of a folder or of a name on the Hub. Of a model with several parts, the text's."""
    transformers = import_transformers()
    _check_folder(source)
    with explained(
        f"cannot load the config of {source}" if Path(source).exists() else _NOT_FOUND.format(source)
    ):
        stored = {**transformers.PreTrainedConfig.get_config_dict(source)[0]}
    if (found := stored.get("model_type")) in (MODEL_TYPE, SWAPPED_TYPE):
        raise ValueError(f"{source} has model_type={found!r}; {loader_advice(found)}")
    text = stored["text_config"] if isinstance(stored.get("text_config"), dict) else stored
    check_option(source, "model_type", text.get("model_type"), *model_types)
    with explained(f"cannot load the config of {source}"):
        if isinstance(text.get("num_hidden_layers"), int):  # Their config makes lists of this length.
            checked_size("num_layers", text["num_hidden_layers"])
        # Its attention never runs, so one that needs another package is no obstacle.
        config = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=False, attn_implementation="eager"
        )
    check_option(source, "model_type", config.get_text_config().model_type, *model_types)
    check_option(source, "quantization_config", getattr(config, "quantization_config", None), None)
    return config.get_text_config()


def read_weights(source: Source, config: Any, dtype: torch.dtype | str) -> Any:
    """The causal language model of `config`, with every tensor from `source`."""
    keywords = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    with explained(f"cannot load the weights of {source}"):
        loaded, notes = import_transformers().AutoModelForCausalLM.from_pretrained(
            source,
            config=config,
            dtype=dtype,
            key_mapping=FAMILIES[config.model_type].key_mapping,
            **keywords,
        )
    # transformers only warns of these, and starts a missing tensor at random.
    faults = [f"{name} is missing" for name in sorted(notes["missing_keys"])]
    extra = [name for name in sorted(notes["unexpected_keys"]) if not name.startswith(_FOR_IMAGES)]
    faults += [f"{name} is not part of the model" for name in extra]
    faults += [f"{name} has shape {list(shape)}" for name, shape, _ in sorted(notes["mismatched_keys"])]
    if faults:
        raise ValueError(f"the weights of {source} do not match its config: {'; '.join(faults[:5])}")
    return loaded


@contextlib.contextmanager
def explained(problem: str) -> Iterator[None]:
    """On a damaged file, transformers raises whatever its parser does."""
    try:
        yield
    except Exception as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"{problem}: {' '.join(str(error).split()) or type(error).__name__}") from error


def is_hub_name(source: Source) -> bool:
    """Only what could be a name, and is no path here, is looked for on the Hub."""
    could_be = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)
    return bool(could_be) and not Path(source).exists()


def _check_folder(source: Source) -> None:
    folder = Path(source)
    if not is_hub_name(source) and not (folder / "config.json").is_file():
        found = (
            "has no config.json"
            if folder.is_dir()
            else "is not a folder"
            if folder.exists()
            else "does not exist"
        )
        raise FileNotFoundError(
            f"{source} {found}; give a model's folder, or its name on the Hugging Face Hub"
        )
