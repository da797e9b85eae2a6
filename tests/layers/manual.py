"""The types that docs/extending.md works out."""

import functools
import re
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

from seqmix.layers import registry

PAGE = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@functools.cache
def manual():
    """Run the page, and return its names. `types` has its registrations, and `checks` its checks."""
    # torch.compile looks a function's globals up through its module.
    page = sys.modules["extending_md"] = ModuleType("extending_md")
    registry.layer_types()  # Entry points load once, so it must not happen into the copy below.
    page.types = dict(registry._TYPES)
    with mock.patch.object(registry, "_TYPES", page.types), mock.patch("seqmix.testing.check_layer") as check:
        for code in EXAMPLES:
            exec(code, vars(page))
    page.checks = check.call_args_list
    return page
