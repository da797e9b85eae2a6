"""The problems to time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

CHANNELS = 2048
DOCUMENTS = (333, 1715, 3001, 777, 2500, 4090, 1200, 2768) * 2

PATH_GRID, PATH_FOX_GRID, PATH_VARIANTS, DELTA_GRID = "PaTH", "PaTH-FoX", "PaTH variants", "Delta rule"
KDA_GRID, LINEAR_FORMS = "KDA", "Other recurrences"


@dataclass(frozen=True)
class Row:
    """One problem.

    `heads` counts the output's heads: query heads for PaTH, value heads for the delta rule.
    A "mixed" gate decays at rates from 1e-4 to 1 over the heads, a "steep" one by 0.05 a token on average.
    """

    name: str
    table: str
    op: str  # "path_attention", or one of `accuracy.LINEAR_OPS`
    batch: int
    length: int
    head_dim: int
    heads: int
    key_heads: int
    gate: Literal["mixed", "steep"] | None = None
    documents: tuple[int, ...] | None = None
    window: int | None = None
    prune: bool = False

    def shortened(self, tokens: int) -> "Row":
        """This row with about `tokens` tokens at most, and the same batch size and number of documents."""
        if self.batch * self.length <= tokens:
            return self
        count = len(self.documents) if self.documents else 1
        each = max(1, tokens // (self.batch * count))
        documents = (each,) * count if self.documents else None
        return replace(self, name=f"{self.name}-short", length=each * count, documents=documents)

    def attention_flops(self) -> int | None:
        """Forward operations of plain attention over the visible keys, where the shape decides them."""
        if self.op != "path_attention" or self.prune:
            return None
        pairs = 0
        for length in self.documents or (self.length,):
            reach = min(self.window or length, length)
            pairs += reach * length - reach * (reach - 1) // 2
        return 4 * self.batch * self.heads * self.head_dim * pairs


def _row(table: str, kind: str, head_dim: int, batch: int, length: int, suffix: str = "") -> Row:
    heads = CHANNELS // head_dim
    return Row(
        name=f"{kind}-d{head_dim}-{batch}x{length}{suffix}",
        table=table,
        op={DELTA_GRID: "delta_rule", KDA_GRID: kind, LINEAR_FORMS: kind}.get(table, "path_attention"),
        batch=batch,
        length=length,
        head_dim=head_dim,
        heads=heads,
        key_heads=heads,
        gate=None if kind in ("path", "delta") else "mixed",
    )


ROWS = (
    *(
        _row(table, kind, head_dim, batch, length)
        for table, kind in ((PATH_GRID, "path"), (PATH_FOX_GRID, "pathfox"))
        for head_dim in (64, 128)
        for batch, length in ((32, 1024), (8, 4096), (2, 16384), (1, 65536))
    ),
    replace(_row(PATH_VARIANTS, "path", 128, 8, 4096, "-grouped"), heads=32, key_heads=8),
    _row(PATH_VARIANTS, "path", 128, 16, 2048),
    replace(_row(PATH_VARIANTS, "path", 128, 1, 32768, "-packed"), documents=DOCUMENTS),
    replace(_row(PATH_VARIANTS, "path", 128, 1, 32768, "-window"), window=1024),
    replace(_row(PATH_VARIANTS, "pathfox", 128, 2, 16384, "-steep"), gate="steep"),
    replace(_row(PATH_VARIANTS, "pathfox", 128, 2, 16384, "-steep-pruned"), gate="steep", prune=True),
    _row(DELTA_GRID, "gdn", 128, 8, 4096),
    _row(DELTA_GRID, "delta", 128, 8, 4096),
    replace(_row(DELTA_GRID, "gdn", 128, 1, 32768, "-k16v32"), key_heads=16, heads=32),
    replace(_row(DELTA_GRID, "gdn", 128, 1, 32768, "-k2v8"), key_heads=2, heads=8),
    replace(_row(DELTA_GRID, "gdn", 128, 1, 32768, "-packed"), documents=DOCUMENTS),
    _row(DELTA_GRID, "gdn", 64, 8, 4096),
    _row(DELTA_GRID, "gdn", 256, 8, 4096),
    _row(KDA_GRID, "kda", 128, 8, 4096),
    replace(_row(KDA_GRID, "kda", 128, 8, 4096, "-steep"), gate="steep"),
    replace(_row(KDA_GRID, "kda", 128, 1, 32768, "-k16v32"), key_heads=16, heads=32),
    replace(_row(KDA_GRID, "kda", 128, 1, 32768, "-k2v8"), key_heads=2, heads=8),
    replace(_row(KDA_GRID, "kda", 128, 1, 32768, "-packed"), documents=DOCUMENTS),
    _row(KDA_GRID, "kda", 64, 8, 4096),
    _row(KDA_GRID, "kda", 256, 8, 4096),
    *(_row(LINEAR_FORMS, kind, 128, 8, 4096) for kind in ("gated_deltanet2", "gla", "mamba2")),
)


def select(patterns: Sequence[str], rows: Sequence[Row] = ROWS) -> list[Row]:
    """The rows whose names match the glob patterns, in the patterns' order. No pattern means all."""
    chosen = []
    for pattern in patterns or ["*"]:
        matches = [row for row in rows if fnmatchcase(row.name, pattern)]
        if not matches:
            raise ValueError(f"no row matches {pattern!r}; --list shows the names")
        chosen += matches
    return list(dict.fromkeys(chosen))
