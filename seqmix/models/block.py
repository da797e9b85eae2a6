"""One block of a language model."""

from typing import Any

from torch import Tensor, nn

from seqmix.layers.cache import Cache
from seqmix.layers.padding import BatchMetadata
from seqmix.models.config import HybridConfig
from seqmix.models.parts import NORMS, build_mlp
from seqmix.models.pattern import LayerSpec, build_mixer


class Block(nn.Module):
    """A mixer, then an MLP, each behind a norm and added to the residual."""

    def __init__(self, config: HybridConfig, spec: LayerSpec) -> None:
        super().__init__()
        assert config.intermediate_size is not None  # the config has filled it in
        self.mixer_norm = NORMS[config.norm](config.hidden_size, config.norm_eps)
        self.mixer = build_mixer(spec, config.hidden_size)
        self.mlp_norm = NORMS[config.norm](config.hidden_size, config.norm_eps)
        self.mlp = build_mlp(config.mlp_type, config.hidden_size, config.intermediate_size)

    def forward(
        self, x: Tensor, stream: Tensor | None, metadata: BatchMetadata, cache: Cache | None
    ) -> tuple[Tensor, Tensor | None]:
        """`stream` is None until a `StreamMixer` starts it, and passes other mixers unchanged."""
        mixer: Any = self.mixer  # perhaps wrapped, by checkpointing or the compiler
        call = {"metadata": metadata, "cache": cache}
        has_stream, normed = hasattr(mixer, "start_stream"), self.mixer_norm(x)
        if has_stream:
            y, stream = mixer(normed, stream=mixer.start_stream(normed) if stream is None else stream, **call)
        else:
            y = mixer(normed, **call)
        x = x + y
        y = self.mlp(self.mlp_norm(x))
        return x + y, mixer.update_stream(stream, y) if has_stream else stream
