"""What lets transformers open a saved model with `trust_remote_code=True`, and no import by the user."""

import os
import uuid
from pathlib import Path

MODULE = "modeling_seqmix.py"
AUTO_MAP = {
    "AutoConfig": "modeling_seqmix.SeqmixConfig",
    "AutoModel": "modeling_seqmix.SeqmixModel",
    "AutoModelForCausalLM": "modeling_seqmix.SeqmixForCausalLM",
    "AutoModelForSequenceClassification": "modeling_seqmix.SeqmixForSequenceClassification",
}
#: The keys of config.json by which transformers and TRL find the class of a saved `HybridLM`.
CLASS_KEYS = {"architectures": ["SeqmixForCausalLM"], "auto_map": AUTO_MAP}

_SOURCE = """\
# The model's code is in the seqmix package. Import any layer types or MLPs of your own here too.
from seqmix.integrations.transformers import *
"""


def write_module(folder: Path) -> None:
    """Write it whole or not at all. One that is there already is kept, with whatever the user has added."""
    if (folder / MODULE).exists():
        return
    partial = folder / f".{MODULE}.{uuid.uuid4().hex}"
    try:
        partial.write_text(_SOURCE, encoding="utf-8")
        os.replace(partial, folder / MODULE)
    finally:
        partial.unlink(missing_ok=True)
