"""Importing an optional dependency only when it is needed."""

import importlib
from types import ModuleType


def import_transformers() -> ModuleType:
    try:
        return importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        if error.name != "transformers":
            raise
        message = 'transformers\' models and tokenizers need the hf extra: pip install "seqmix[hf]"'
        raise ModuleNotFoundError(message, name=error.name) from error
