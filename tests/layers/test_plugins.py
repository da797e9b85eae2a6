"""Layer types from other installed packages."""

import sys

import pytest

import seqmix
from seqmix.layers import registry

MODULE = """
import seqmix

@seqmix.register("acme:wide")
class Wide(seqmix.layers.DeltaNet): ...

class Plain(seqmix.layers.NoPEAttention): ...
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package on the path as pip would, with these lines in its group `seqmix.layers`."""

    def run(entries):
        (tmp_path / "acme_layers.py").write_text(MODULE)
        (info := tmp_path / "acme-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[seqmix.layers]\n{entries}")
        monkeypatch.syspath_prepend(tmp_path)
        registry._load_plugins.cache_clear()

    seqmix.layer_types()
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))
    yield run
    sys.modules.pop("acme_layers", None)


def test_an_entry_point_is_loaded_when_a_string_needs_it(install):
    install("acme = acme_layers\nacme_plain = acme_layers:Plain\n")
    seqmix.build("path", 8, 1)
    assert "acme_layers" not in sys.modules
    assert type(seqmix.build("ACME:wide", 8, 1)).__name__ == "Wide"
    assert type(seqmix.build("acme_plain", 8, 1)).__name__ == "Plain"
    assert [name for name in seqmix.layer_types() if "acme" in name] == ["acme_plain"]
    with pytest.raises(ValueError, match=r"The nearest is 'acme:wide'; choose from acme:wide\.$"):
        seqmix.build("acme:wid", 8, 1)
    with pytest.raises(ValueError, match="No installed package registers types under 'other:'"):
        seqmix.build("other:wide", 8, 1)


def test_a_broken_package_is_named_and_spares_the_others(install):
    install("broken = acme_missing\nacme = acme_layers\n")
    with pytest.warns(UserWarning, match="cannot load the layer types of acme_missing: ModuleNotFoundError"):
        assert seqmix.build("acme:wide", 8, 1).num_heads == 1
