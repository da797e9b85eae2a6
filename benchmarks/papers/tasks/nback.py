"""N-back recall: keys alternate with values, and a key asks for the N-th most recent value that it had."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from benchmarks.papers.experiment import UNSCORED, Batch, Experiment, Presentation, Sample, Variant, integers
from benchmarks.papers.scoring import by_position, error


@dataclass(frozen=True)
class NBack:
    """The first `keys` ids are keys, and as many again are values.

    A row uses all the keys, halved from 0 to `halvings` times. The easier rows get learning started.
    """

    back: int
    length: int
    keys: int
    halvings: int = 0

    def __call__(self, rows: int, source: torch.Generator) -> Batch:
        shape = rows, self.length // 2
        used = self.keys // 2 ** integers(0, self.halvings, (rows, 1), source)
        first = integers(0, self.keys - 1, (rows, 1), source)
        keys = (first + integers(0, self.keys - 1, shape, source) % used) % self.keys
        values = integers(self.keys, 2 * self.keys - 1, shape, source)
        # Sorted by key and then by time, the answer lies `back` places earlier, if that has the same key.
        grouped, order = keys.sort(dim=1, stable=True)
        earlier_key, earlier_value = (
            F.pad(x, (self.back, 0), value=-1)[:, : shape[1]] for x in (grouped, values.gather(1, order))
        )
        answers = keys.scatter(1, order, earlier_value.masked_fill(earlier_key != grouped, UNSCORED))
        targets = torch.stack([answers, torch.full_like(answers, UNSCORED)], dim=-1)
        return torch.stack([keys, values], dim=-1).flatten(1), targets.flatten(1)


def _variant(layer: str, back: int) -> Variant:
    model = {"vocab_size": 64, "hidden_size": 256, "num_heads": 2, "num_layers": 2, "layer_types": layer}
    training, tests = NBack(back, 768, 32, halvings=4), {"pairs": Sample(NBack(back, 768, 32), 1024, 64)}
    return Variant(layer, model, training, Sample(training, 256), tests, f"N = {back}")


EXPERIMENT = Experiment(
    name="nback",
    variants=[_variant(layer, back) for back in (1, 2, 3, 4) for layer in ("rope", "fox", "path")],
    batch_size=16,
    steps=5000,
    search_steps=600,
    rates=(3e-4, 1e-3, 3e-3),
    side_by_side=12,
    presentation=Presentation(
        task="In 768 tokens, 32 keys alternate with 32 values, all drawn at random. At each key, give the "
        "N-th most recent value that it had, if it had as many. Chance is 3.1%. Each training row uses 2, "
        "4, 8, 16 or 32 of the keys, and each test row all 32.",
        paper="In the PaTH paper, with a model of the same size and the same length, PaTH succeeds for N "
        "below 4 and FoX struggles. Its budget is not compared with ours.",
        columns={"right, %": lambda tests: f"{100 - 100 * error(tests['pairs']):.1f}"},
        curve=lambda tests: [
            (x, 100 - 100 * error(tests["pairs"], at)) for x, at in by_position(tests["pairs"])
        ],
        axes={"xlabel": "position", "ylabel": "right values, %"},
    ),
)
