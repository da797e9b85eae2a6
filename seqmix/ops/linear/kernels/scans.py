"""Launching the scans of scan.py, over whole sequences or over their parts (split.py)."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from seqmix.ops.kernels.configs import Formats, LaunchConfig
from seqmix.ops.kernels.launch import launch, tma_planes, tma_rows, tma_tokens
from seqmix.ops.linear.kernels.chunk_forward import Chunks
from seqmix.ops.linear.kernels.configs import SEGMENT, ScanConfigs, bounded_dtype
from seqmix.ops.linear.kernels.layout import Sizes
from seqmix.ops.linear.kernels.scan import Vectors, delta_bwd_scan, delta_fwd_scan
from seqmix.ops.linear.kernels.split import delta_scan_chain


class Scanned(NamedTuple):
    """What the backward's two scans leave for its chunk kernel."""

    states: Tensor  # [slots, HV, V, K] S' at each chunk's start
    state_sizes: Tensor | None  # [slots, HV, V] the factor on each row of S', with one gate for a head
    u: Tensor | None  # [B, T, HV, V] U, unless it is V
    d_states: Tensor  # [slots, HV, V, K] dS' at each chunk's end
    f: Tensor  # [B, T, HV, V] dV; or F, with a gate for each channel


class Segments(NamedTuple):
    """What the forward leaves for segment_backward.py."""

    checkpoints: Tensor  # [slots // SEGMENT + 1, HV, K, V] S at each segment's start, by its first slot
    u: Tensor | None = None  # [B, T, HV, V] U, unless it is V


class Scans(NamedTuple):
    """One call's scans. States are ``[sequences, HV, K, V]``, in the kernels' head sizes."""

    vectors: Vectors
    chunks: Chunks
    summaries: Tensor | None  # [sequences * parts * HV, K, V + K], if the sequences are split
    cu_seqlens: Tensor | None
    sequences: int
    parts: int  # at least 1
    sizes: Sizes
    formats: Formats
    configs: ScanConfigs

    def forward(
        self, v: Tensor, initial: Tensor | None, out: Tensor, keep_final: bool, segments: Segments | None
    ) -> Tensor | None:
        """Fill ``out``, any summaries and any ``segments``, and give the final states if they are kept."""
        if self.summaries is not None:
            self._scan(
                self.configs.summary, v, None, self.summaries, inner=initial is None and not keep_final
            )
        final = self._new_states() if keep_final else None
        kept = {} if segments is None else segments._asdict()
        self._scan(self.configs.forward, v, self._chain(initial), final=final, out=out, **kept)
        return final if final is None or self.parts == 1 else final[self.parts - 1 :: self.parts]

    def recompute(self, v: Tensor, initial: Tensor | None, scanned: Scanned) -> None:
        """Fill the states, their sizes and U."""
        states, sizes, u = scanned[:3]
        self._scan(self.configs.states, v, self._chain(initial), states=states, state_sizes=sizes, u=u)

    def backward(
        self, d_out: Tensor, d_final: Tensor | None, d_states: Tensor, f: Tensor, keep_initial: bool
    ) -> Tensor | None:
        """Fill ``d_states`` and ``f``, and give the initial states' gradient if it is to be kept."""
        if self.summaries is not None:
            offsets = self._new_states()
            self._scan_back(d_out, None, offsets)
            d_final = self._chain(d_final, offsets)
        d_initial = self._new_states() if keep_initial else None
        self._scan_back(d_out, d_final, d_initial, d_states, f)
        return d_initial if d_initial is None or self.parts == 1 else d_initial[:: self.parts]

    def _new_states(self) -> Tensor:
        shape = self.sequences * self.parts, self.sizes.heads, self.formats.key_size, self.formats.value_size
        return self.chunks.factors.new_empty(shape)

    def _tokens(self, x: Tensor | None, columns: int) -> TensorDescriptor | None:
        return None if x is None else tma_tokens(x, self.formats.chunk, columns)

    def _launch(
        self,
        scan: Any,
        config: LaunchConfig,
        width: int,
        values: Tensor,
        reads: bool,
        *rest: Any,
        **more: int,
    ) -> None:
        """Descriptors cost host time, so q and A_qk come only if the scan ``reads``."""
        formats, vectors, (A_kk, _, factors) = self.formats, self.vectors, self.chunks
        q, A_qk = (vectors.q, self.chunks.A_qk) if reads else (None, None)
        launch(
            scan,
            self.sequences * self.parts * self.sizes.heads * width // config.tile,
            config,
            *(self._tokens(x, formats.key_size) for x in (q, vectors.k, vectors.erase)),
            self._tokens(values, config.tile),
            *(None if x is None else tma_rows(x, formats.chunk) for x in (A_kk, A_qk)),
            tma_rows(factors, 1),
            None if vectors.total is None else tma_rows(vectors.total, 1),
            *(factors, self.cu_seqlens, *rest, self.parts, self.sizes.length, self.sizes.heads),
            self.sizes.heads // vectors.k.shape[2],
            K=formats.key_size,
            V=formats.value_size,
            CHUNK=formats.chunk,
            PRECISION=formats.precision,
            TILE=config.tile,
            STAGES=config.stages,
            SINGLE=config.single_buffered,
            **more,
        )

    def _scan(
        self,
        config: LaunchConfig,
        v: Tensor,
        initial: Tensor | None,
        final: Tensor | None = None,
        out: Tensor | None = None,
        states: Tensor | None = None,
        state_sizes: Tensor | None = None,
        u: Tensor | None = None,
        checkpoints: Tensor | None = None,
        inner: bool = False,
    ) -> None:
        width = self.formats.value_size if final is None else final.shape[-1]
        self._launch(
            *(delta_fwd_scan, config, width, v, out is not None, initial, final),
            self._tokens(out, config.tile),
            None if states is None else tma_rows(states, config.tile),
            *(state_sizes, self._tokens(u, config.tile), checkpoints),
            WIDTH=width,
            SEGMENT=SEGMENT,
            INNER=inner,
        )

    def _scan_back(
        self,
        d_out: Tensor,
        d_final: Tensor | None,
        d_initial: Tensor | None,
        d_states: Tensor | None = None,
        f: Tensor | None = None,
    ) -> None:
        config, formats, kept = self.configs.backward, self.formats, None
        if d_states is not None and d_states.ndim == 5:
            kept = tma_planes(d_states, config.tile // formats.chunk, formats.chunk, formats.key_size)
        elif d_states is not None:
            kept = tma_rows(d_states, config.tile)
        results = d_final, d_initial, kept, self._tokens(f, config.tile)
        self._launch(delta_bwd_scan, config, formats.value_size, d_out, True, *results)

    def _chain(self, state: Tensor | None, offsets: Tensor | None = None) -> Tensor | None:
        """One ``state`` for each sequence made one for each part; see ``delta_scan_chain``."""
        if self.summaries is None:
            return state
        starts, formats, config = self._new_states(), self.formats, self.configs.chain
        launch(
            delta_scan_chain,
            self.sequences * self.sizes.heads * formats.value_size // config.tile,
            config,
            *(self.summaries, offsets, state, starts, self.parts, self.sizes.heads),
            BOUNDED=bounded_dtype(formats),
            K=formats.key_size,
            V=formats.value_size,
            PRECISION=formats.precision,
            TILE=config.tile,
            LOOP_TILE=config.loop_tile,
        )
        return starts
