"""What the transformers models share: `HybridLM`'s backbone, called, initialised and saved in their way."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from seqmix.inspection import AttentionMap, record_attention_maps
from seqmix.integrations.transformers import initialization, sizes
from seqmix.integrations.transformers.cache import CACHE_KEYWORD
from seqmix.integrations.transformers.calls import Call
from seqmix.integrations.transformers.config import SeqmixConfig
from seqmix.layers.padding import Packing
from seqmix.models import rebuild
from seqmix.models.backbone import Backbone, LanguageModel
from seqmix.models.block import Block
from seqmix.models.hybrid import HybridLM


class SeqmixPreTrainedModel(Backbone, PreTrainedModel):
    """A model that holds the backbone's modules itself, so that their names are those of a `HybridLM`."""

    post_init: Callable[[], None]
    loss_function: Callable[..., Tensor]
    get_output_embeddings: Callable[[], Any]
    _gradient_checkpointing_func: Callable[..., Any]

    config_class = SeqmixConfig
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["Block"]

    def _build(self) -> None:
        self._add_modules(self.config._as_hybrid())
        self.gradient_checkpointing = False
        self._is_fresh = True  # so that `post_init` does not initialise everything a second time
        self.post_init()
        self._is_fresh = False

    def _decode(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: DynamicCache | None,
        inputs_embeds: Tensor | None,
        use_cache: bool | None,
        *,
        output_hidden_states: bool | int | Sequence[int] | None = None,
        output_attentions: bool | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """The pass up to the last hidden states."""
        call = Call.read(
            self, input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs
        )
        inputs, packing = call.inputs, call.packing
        wanted = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        last = min(len(self.layers), self.config.num_layers)
        chosen = _chosen_states(wanted, last + 1)
        states: dict[int, Tensor] = {}

        def run_block(index: int, x: Tensor, *rest: Any) -> Any:
            if index in chosen:
                states[index] = x
            return self._run_block(index, x, *rest)

        prepared = None if call.past is None else call.past.prepare(self, len(inputs), self._run_block)
        has_maps = self.config.output_attentions if output_attentions is None else output_attentions
        recording: AbstractContextManager[list[AttentionMap]]
        recording = record_attention_maps(self) if has_maps else nullcontext([])
        with recording as maps:
            hidden = self._hidden_states(
                inputs if packing is None else packing.pack(inputs),
                call.boundaries,
                call.mask if packing is None else None,
                prepared,
                embedded=call.embedded,
                run_block=run_block,
            )
        cache = call.finish(self._wants_cache(use_cache))
        states = {i: x if packing is None else packing.unpack(x) for i, x in {**states, last: hidden}.items()}
        hidden_states = tuple(states[i] if i in chosen else None for i in range(last + 1)) if chosen else None
        return BaseModelOutputWithPast(
            last_hidden_state=states[last],
            hidden_states=hidden_states,
            attentions=tuple(_weights(each, packing) for each in maps) if has_maps else None,
            **{CACHE_KEYWORD: cache},
        )

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *rest: Any, **keywords: Any) -> Any:
        """Load as any transformers model does, unless config.json is far deeper than the weights."""
        if pretrained_model_name_or_path is not None:
            sizes.check_folder(Path(pretrained_model_name_or_path, keywords.get("subfolder") or ""), keywords)
        return super().from_pretrained(pretrained_model_name_or_path, *rest, **keywords)

    @staticmethod
    def _finalize_model_loading(model: PreTrainedModel, load_config: Any, loading_info: Any) -> Any:
        if not load_config.ignore_mismatched_sizes:
            sizes.refuse_mismatches(load_config.pretrained_model_name_or_path, loading_info.mismatched_keys)
        return PreTrainedModel._finalize_model_loading(model, load_config, loading_info)

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        """Save as any transformers model does, unless loading would build another model from the config."""
        # transformers itself describes adapters and quantised modules.
        if not (getattr(self, "_hf_peft_config_loaded", False) or getattr(self, "hf_quantizer", None)):
            rebuilt = HybridLM._built_on("meta", self.config._as_hybrid())
            if not isinstance(self, LanguageModel):
                del rebuilt.lm_head
            rebuild.check_modules(self, rebuilt)
        state_dict = rebuild.unwrapped(self.state_dict() if state_dict is None else state_dict)
        single, index = (Path(save_directory) / name for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
        before = _written(single), _written(index)
        super().save_pretrained(save_directory, is_main_process, state_dict, *rest, **keywords)
        # transformers leaves an earlier single file beside new shards, where it would hide them.
        if _written(single) == before[0] and _written(index) != before[1]:
            single.unlink(missing_ok=True)

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Embedding:
        """As for any model. Without `mean_resizing`, new rows are drawn with the old rows' deviation."""
        old = self.config.vocab_size
        embedding = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        if not mean_resizing and self.config.vocab_size > old:
            for module in filter(None, (embedding, self.get_output_embeddings())):
                weight = module.weight.detach()
                weight[old:].normal_().mul_(weight[:old].std())
        return embedding

    @classmethod
    def register_for_auto_class(cls, auto_class: object = "AutoModel") -> None:
        """As for `SeqmixConfig`."""
        if not cls.__module__.startswith("seqmix."):
            super().register_for_auto_class(auto_class)

    def _check_and_adjust_attn_implementation(
        self, attn_implementation: str | None, *rest: Any, **keywords: Any
    ) -> str:
        """The layers choose their own kernels, so transformers' are neither needed nor imported."""
        name = attn_implementation or "eager"
        if name not in ("eager", *ALL_ATTENTION_FUNCTIONS) and "/" not in name:  # a kernel on the Hub
            raise ValueError(f"unknown attn_implementation {name!r}; a seqmix model needs none")
        return "eager"

    def _init_weights(self, module: nn.Module) -> None:
        """Every route of initialisation calls this on each module, after that module's children."""
        if not initialization.unfilled(module):
            return
        if isinstance(module, Block):
            for index, layer in zip(range(self.config.num_layers), self.layers, strict=False):
                if module in layer.modules():  # the layer may be a wrapper
                    rebuild.start_afresh(initialization.unfilled(module), self.config._as_hybrid(), index)
        elif not initialization.reset(module, tied=self.config.tie_word_embeddings):
            super()._init_weights(module)

    def _initialize_weights(self, module: nn.Module, *rest: Any, **keywords: Any) -> None:
        """The other argument would have transformers skip modules with no tensors of their own, as blocks."""
        if self._is_fresh:
            vars(module)["_is_hf_initialized"] = True
        super()._initialize_weights(module)

    def _wants_cache(self, use_cache: bool | None) -> bool:
        return (self.config.use_cache if use_cache is None else use_cache) and not self._is_checkpointing()

    def _is_checkpointing(self) -> bool:
        return self.gradient_checkpointing and self.layers.training and torch.is_grad_enabled()

    def _run_block(self, index: int, *arguments: Any) -> Any:
        if index >= self.config.num_layers:  # as in Llama, for an early exit
            return arguments[:2]
        if self._is_checkpointing() and index % self._checkpoint_every == 0:
            return self._gradient_checkpointing_func(self.layers[index], *arguments)
        return self.layers[index](*arguments)

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Callable[..., Any] = checkpoint,
        every_n_layers: int = 1,
    ) -> None:
        super()._set_gradient_checkpointing(enable, gradient_checkpointing_func)
        self._checkpoint_every = every_n_layers


def _chosen_states(wanted: bool | int | Sequence[int] | None, count: int) -> list[int]:
    """`output_hidden_states` asks for all, for none, or for those at some indices."""
    if wanted is None or isinstance(wanted, bool):
        return list(range(count if wanted else 0))
    return [i % count for i in ([wanted] if isinstance(wanted, int) else wanted) if -count <= i < count]


def _weights(found: AttentionMap, packing: Packing | None) -> Tensor | None:
    """`[batch, heads, time, keys]`, also where the layer saw all the rows packed into one."""
    if packing is None or found.weights is None:
        return found.weights
    place = packing.place
    by_token = found.weights[0].unflatten(2, (place.numel(), -1))  # a token may have several keys
    return by_token[:, place[:, :, None], place[:, None]].flatten(3).transpose(0, 1)


def _written(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
