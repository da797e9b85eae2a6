"""DeltaNet, Gated DeltaNet, and DeltaProduct (arXiv 2502.10297), which takes several steps for each token.

    S_t = exp(g_t) (I - beta_t k_t k_t') S_{t-1} + beta_t k_t v_t',    o_t = scale * S_t' q_t

All three run on `ops.delta_rule`, in seqmix/ops/linear.
"""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.fusion import convolve, project
from seqmix.layers.modules import RMSNorm, ShortConvolution, init_decay
from seqmix.layers.options import flag, positive_float, positive_int
from seqmix.layers.precision import upcast
from seqmix.layers.registry import register
from seqmix.ops.gates.api import delta_gates


@register("deltanet")
class DeltaNet(SequenceMixer):
    """Linear attention whose fixed-size state is updated by the delta rule.

    Args:
        num_v_heads: Heads of v and beta. It is a multiple of `num_heads`, which is the default.
        head_v_dim: Size of a value head. The default is `head_dim`.
        conv_size: Width of the short convolutions on q, k and v.
        allow_neg_eigval: Let beta reach 2 instead of 1, so that a step can reflect the state.
        norm_eps: Epsilon of the RMS norm on the output.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """

    no_weight_decay = ("A_log", "dt_bias")
    op_name = "delta_rule"
    unpad = passes_states = True
    shard_plan = (
        dict.fromkeys(("q_proj", "k_proj", "v_proj", "b_proj", "a_proj", "g_proj"), "colwise")
        | dict.fromkeys(("q_conv1d", "k_conv1d", "v_conv1d", "A_log", "dt_bias"), "colwise")
        | {"o_norm": "replicate", "o_proj": "rowwise"}
    )
    g_proj: nn.Module
    _is_gated = False
    decay_name: str | None = None  # of the projection that goes with `A_log` and `dt_bias`, if there is one
    num_steps = 1  # for each token; `DeltaProduct` takes more

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_v_heads: int | None = None,
        head_v_dim: int | None = None,
        conv_size: int = 4,
        allow_neg_eigval: bool = False,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.num_v_heads = positive_int("num_v_heads", num_v_heads, default=num_heads)
        if self.num_v_heads % num_heads:
            raise ValueError(f"num_v_heads must be a multiple of num_heads={num_heads}, got {num_v_heads}")
        self.head_v_dim = positive_int("head_v_dim", head_v_dim, default=self.head_dim)
        self.allow_neg_eigval = flag("allow_neg_eigval", allow_neg_eigval)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size, out_size = num_heads * self.head_dim, self.num_v_heads * self.head_v_dim
        key_size, value_size = self.num_steps * query_size, self.num_steps * out_size
        self.q_proj = nn.Linear(hidden_size, query_size, bias=False, **factory)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.v_proj = nn.Linear(hidden_size, value_size, bias=False, **factory)
        self.b_proj = nn.Linear(hidden_size, self.num_steps * self.num_v_heads, bias=False, **factory)
        self.q_conv1d = ShortConvolution(query_size, conv_size, **factory)
        self.k_conv1d = ShortConvolution(key_size, conv_size, **factory)
        self.v_conv1d = ShortConvolution(value_size, conv_size, **factory)
        self.o_norm = RMSNorm(self.head_v_dim, positive_float("norm_eps", norm_eps), **factory)
        self.o_proj = nn.Linear(out_size, hidden_size, bias=False, **factory)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self._is_gated:
            init_decay(self.A_log, self.dt_bias)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        modules = [self.q_proj, self.k_proj, self.v_proj, self.b_proj]
        if self.decay_name is not None:
            modules.append(getattr(self, self.decay_name))
        q, k, v, b, *decay = project(x, modules, context)
        heads = {
            "q": q.unflatten(-1, (-1, self.head_dim)),
            "k": k.unflatten(-1, (-1, self.head_dim)),
            "v": v.unflatten(-1, (-1, self.head_v_dim)),
        }
        if not decay:
            beta = upcast(b).sigmoid()
            return heads | {"beta": 2 * beta if self.allow_neg_eigval else beta}
        max_beta = 2 if self.allow_neg_eigval else 1
        beta, g = delta_gates(b, decay[0], self.A_log, self.dt_bias, max_beta=max_beta, backend=self.backend)
        return heads | {"beta": beta, "g": g}

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k, v = self._convolved(heads, context)
        return context.delta_rule(q, k, v, beta=heads["beta"], g=heads.get("g"), normalize_qk=True)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        gate = (
            self.g_proj(context.autocast(x)).unflatten(-1, (-1, self.head_v_dim)) if self._is_gated else None
        )
        return self.o_proj(self.o_norm(mixed, gate, backend=self.backend).flatten(-2))

    def op_head_dim(self) -> int:
        return max(self.head_dim, self.head_v_dim)

    def _convolved(self, heads: dict[str, Tensor], context: MixContext) -> list[Tensor]:
        modules = self.q_conv1d, self.k_conv1d, self.v_conv1d
        return convolve((heads["q"], heads["k"], heads["v"]), modules, context)

    def _add_gates(self) -> None:
        """Give the layer the decay and the output gate of `GatedDeltaNet`."""
        self._is_gated, self.decay_name, factory = True, "a_proj", self.factory_kwargs()
        self.a_proj = nn.Linear(self.hidden_size, self.num_v_heads, bias=False, **factory)
        self.g_proj = nn.Linear(self.hidden_size, self.o_proj.in_features, bias=False, **factory)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        init_decay(self.A_log, self.dt_bias)


@register("gated_deltanet")
class GatedDeltaNet(DeltaNet):
    """DeltaNet with a decay per value head and a gate on the output.

    The decay is `g = -exp(A_log) softplus(a_proj(x) + dt_bias)` and the output gate is `silu(g_proj(x))`.

    Args:
        options: Those of `DeltaNet`.
    """

    def __init__(self, hidden_size: int, num_heads: int, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self._add_gates()


@register("delta_product")
class DeltaProduct(DeltaNet):
    """DeltaNet whose state takes a product of Householder steps at each token.

    Args:
        num_steps: Delta steps for each token. The rows of `k_proj`, `v_proj` and `b_proj` go by head, then
            by step.
        forget_gate: Add the decay and the output gate of `GatedDeltaNet`.
        options: Those of `DeltaNet`. State tracking needs `allow_neg_eigval=True`.
    """

    unpad = passes_states = True

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_steps: int = 2,
        forget_gate: bool = False,
        **options: Any,
    ) -> None:
        self.num_steps = positive_int("num_steps", num_steps)
        super().__init__(hidden_size, num_heads, **options)
        if flag("forget_gate", forget_gate):
            self._add_gates()

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        """The steps form one longer sequence. The decay precedes a token's first, and q follows its last."""
        steps = self.num_steps
        q, k, v = self._convolved(heads, context)
        k, v, beta = (rearrange(x, "b t (h s) ... -> b (t s) h ...", s=steps) for x in (k, v, heads["beta"]))
        q = F.pad(q[:, :, None], (0, 0, 0, 0, steps - 1, 0)).flatten(1, 2)
        g = F.pad(heads["g"][:, :, None], (0, 0, 0, steps - 1)).flatten(1, 2) if "g" in heads else None
        out = context.stretched(steps).delta_rule(q, k, v, beta=beta, g=g, normalize_qk=True)
        return out[:, steps - 1 :: steps]
