"""The examples in the README and the manual run, and the API page lists every exported name.

A block fenced as `python` runs, with its page's earlier blocks before it. One fenced as `py` needs a GPU, a
download or a launcher.
"""

import re
from pathlib import Path

import pytest

import seqmix

ROOT = Path(__file__).parents[1]

# These pages' tests also check what the examples give.
TESTED_ELSEWHERE = ("extending.md", "generation.md")


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if examples(page) and page.name not in TESTED_ELSEWHERE
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"vocab_size": 256, "hidden_size": 16, "num_heads": 2, "num_layers": 1}
    seqmix.HybridLM(seqmix.HybridConfig(**sizes, layer_types="path")).save(
        "runs/model"
    )  # as `seqmix train` does
    names = {}
    for number, code in enumerate(examples(page), start=1):
        exec(compile(code, f"{page.name}, example {number}", "exec"), names)
    assert "seqmix" in names or "ops" in names


@pytest.mark.parametrize("module", [seqmix, seqmix.ops, seqmix.layers, seqmix.distributed])
def test_the_api_page_lists_every_exported_name(module):
    listed = re.findall(r":: ([\w.]+)", (ROOT / "docs" / "api.md").read_text(encoding="utf-8"))
    exported = [f"{module.__name__}.{name}" for name in module.__all__ if callable(getattr(module, name))]
    assert [name for name in exported if name not in listed] == []
