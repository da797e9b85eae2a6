import pytest


@pytest.fixture
def untuned(monkeypatch):
    """Take the first setting of each of flash-linear-attention's kernels. Tuning takes minutes."""
    pytest.importorskip("fla.layers")
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs
    monkeypatch.setattr(Autotuner, "prune_configs", lambda *arguments: prune(*arguments)[:1])
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
    # The choice must not reach the disk, where a benchmark would find it.
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, tune: tune())
