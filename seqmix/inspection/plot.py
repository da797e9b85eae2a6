"""Drawing attention maps."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from seqmix.inspection.maps import AttentionMap

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INCHES_A_TOKEN, _LEAST_INCHES, _MOST_INCHES = 0.16, 3.0, 16.0


def plot_attention_maps(
    maps: AttentionMap | Sequence[AttentionMap],
    *,
    row: int = 0,
    heads: Sequence[int] | None = None,
    tokens: Sequence[str] | None = None,
) -> "Figure":
    """Draw a row of panels for each map that has weights, with a column for each head. It needs matplotlib.

    Queries run down and keys across. Under the weights are beta and the forget gate, `exp(g)`, if any.

    Args:
        maps: From `attention_maps`.
        row: The row of the batch.
        heads: The heads to draw. The default is all.
        tokens: A label for each token.
    """
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'plots need an extra: pip install "seqmix[plot]"', name=error.name
        ) from error

    given = [maps] if isinstance(maps, AttentionMap) else maps
    drawn = [(one, one.weights.shape) for one in given if one.weights is not None]
    if not drawn:
        raise ValueError("none of the maps has weights to draw")
    for one, (rows, count, time, _) in drawn:
        if not -rows <= row < rows:
            raise ValueError(f"row must be below the batch size, {rows}, got {row}")
        if heads is not None and not (heads and all(0 <= head < count for head in heads)):
            raise ValueError(f"heads must be from 0 to {count - 1} for {one.name!r}, got {list(heads)}")
        if tokens is not None and len(tokens) != time:
            raise ValueError(f"tokens must hold a label for each of the {time} tokens, got {len(tokens)}")

    columns = len(heads) if heads else max(shape[1] for _, shape in drawn)
    inches = min(max(_INCHES_A_TOKEN * len(tokens or ()), _LEAST_INCHES), _MOST_INCHES)
    figure = pyplot.figure(figsize=(1.2 * inches * columns, 1.3 * inches * len(drawn)), layout="constrained")
    grid = figure.add_gridspec(len(drawn), columns)
    for index, (one, shape) in enumerate(drawn):
        for column, head in enumerate(heads or range(shape[1])):
            panels: Any = grid[index, column].subgridspec(2, 1, height_ratios=(5, 1)).subplots(sharex=True)
            _draw(one, row, head, tokens, *panels)
    return figure


def _draw(one: AttentionMap, row: int, head: int, tokens: Sequence[str] | None, top: Any, strip: Any) -> None:
    assert one.weights is not None
    weights = one.weights[row, head].float().cpu()
    (time, keys), largest = weights.shape, weights.nan_to_num(0).abs().max().item() or 1.0
    colours = {"cmap": "RdBu", "vmin": -largest} if (weights < 0).any() else {"cmap": "Blues", "vmin": 0}
    extent = (-0.5, time - 0.5, time - 0.5, -0.5)
    top.figure.colorbar(
        top.imshow(weights.numpy(), vmax=largest, extent=extent, aspect="auto", **colours), ax=top
    )
    top.set(title=f"{one.name} head {head}".strip(), ylabel="query")

    curves = {"beta": one.beta, "exp(g)": None if one.g is None else one.g.exp()}
    places = (torch.arange(keys) + 0.5) * time / keys - 0.5
    for label, curve in curves.items():
        if curve is not None and curve.shape[1:3] == (keys, one.weights.shape[1]):
            # A gate for each channel is drawn as its mean.
            strip.plot(places, curve[row, :, head].float().reshape(keys, -1).mean(1).cpu(), ".-", label=label)
    if strip.lines:
        strip.set_ylim(bottom=0)
        strip.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="x-small", frameon=False)
    else:
        strip.remove()
        top.tick_params(labelbottom=True)
    bottom = strip if strip.lines else top
    bottom.set_xlabel("key")
    if tokens is not None:
        style = {"fontsize": "x-small", "parse_math": False}
        top.set_yticks(range(time), tokens, **style)
        bottom.set_xticks(range(time), tokens, rotation=90, **style)
