"""Flip-flop: instructions alternate with bits, and a read must repeat the bit that was last written."""

from dataclasses import dataclass

import torch

from benchmarks.papers.experiment import UNSCORED, Batch, Experiment, Presentation, Sample, Variant, integers
from benchmarks.papers.scoring import by_position, error

WRITE, READ, IGNORE = 2, 3, 4  # after the two bits


@dataclass(frozen=True)
class FlipFlop:
    """Starts with a write and ends with a read. Between them, writes and reads are equally likely."""

    length: int
    ignores: float

    def __call__(self, rows: int, source: torch.Generator) -> Batch:
        shape, device = (rows, self.length // 2), source.device
        is_ignored = torch.rand(shape, generator=source, device=device) < self.ignores
        instructions = integers(WRITE, READ, shape, source).masked_fill(is_ignored, IGNORE)
        instructions[:, 0], instructions[:, -1] = WRITE, READ
        bits = integers(0, 1, shape, source)
        last_write = (torch.arange(shape[1], device=device) * (instructions == WRITE)).cummax(1).values
        bits = torch.where(instructions == READ, bits.gather(1, last_write), bits)
        inputs = torch.stack([instructions, bits], dim=-1).flatten(1)
        return inputs, inputs.roll(-1, 1).masked_fill(inputs != READ, UNSCORED)


_IGNORES = {"as trained": 0.8, "sparse": 0.98, "dense": 0.1}


def _variant(layer: str, length: int = 512) -> Variant:
    model = {"vocab_size": 5, "hidden_size": 64, "num_heads": 2, "num_layers": 1, "layer_types": layer}
    tests = {name: Sample(FlipFlop(length, share), 8192, 64) for name, share in _IGNORES.items()}
    training = tests["as trained"].draw
    return Variant(layer, model, training, Sample(training, 1024), tests)


EXPERIMENT = Experiment(
    name="flipflop",
    variants=[_variant(layer) for layer in ("rope", "nope", "fox", "path", "path_fox")],
    batch_size=32,
    steps=4000,
    search_steps=4000,
    rates=(1e-3, 3e-3, 1e-2),
    seeds=3,
    presentation=Presentation(
        task="In 512 tokens, instructions to write, read or ignore alternate with bits, and the bit after a "
        "read is the one last written. Ignores are 80% of the instructions in training, 98% in the sparse "
        "test and 10% in the dense one. The figures are the wrong reads in percent.",
        paper="The PaTH paper's model also has one layer and two heads, and its length is the same.",
        columns={name: lambda tests, name=name: f"{100 * error(tests[name]):.3g}" for name in _IGNORES},
        published={
            "as trained": {"rope": "6.9", "fox": "8.3", "path": "0"},
            "sparse": {"rope": "40.3", "fox": "36.3", "path": "0.0001"},
            "dense": {"rope": "0.01", "fox": "0", "path": "0"},
        },
        curve=lambda tests: [(x, 100 * error(tests["sparse"], at)) for x, at in by_position(tests["sparse"])],
        axes={"xlabel": "position", "ylabel": "wrong reads in the sparse test, %"},
    ),
)
