"""Train one layer to follow swaps, and draw its attention for the manual: `python -m benchmarks.swaps`.

Each of four cups gets a letter. Then cups are swapped, and questions ask which letter a cup holds.
"""

import argparse
import itertools
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.training.loop import lr_factor, make_optimizer

CUPS, LETTERS, UNSCORED = "1234", "ABCDEFGH", -100
SWAPS = [f"{a}↔{b}" for a, b in itertools.combinations(CUPS, 2)]
QUESTIONS = [f"{cup}?" for cup in CUPS]
TOKENS = [*LETTERS, *(f"{cup}={letter}" for cup in CUPS for letter in LETTERS), *SWAPS, *QUESTIONS]
MOVES, BATCH_SIZE, LR = 20, 64, 1e-2
EXAMPLE = "1=A 2=B 3=C 4=D 1? 1↔2 1? 2↔3 3? 1↔4 1? 4? 3↔4 4? 1↔3 2↔4 2? 1?".split()  # noqa: SIM905


def answers(game: list[str]) -> list[int]:
    held, targets = {}, []
    for token in game:
        if token in SWAPS:
            held[token[0]], held[token[2]] = held[token[2]], held[token[0]]
        elif token not in QUESTIONS:
            held[token[0]] = token[2]
        targets.append(TOKENS.index(held[token[0]]) if token in QUESTIONS else UNSCORED)
    return targets


def encoded(games: list[list[str]]) -> tuple[Tensor, Tensor]:
    ids = [[TOKENS.index(token) for token in game] for game in games]
    return torch.tensor(ids), torch.tensor([answers(game) for game in games])


def draw(rows: int, rng: random.Random) -> tuple[Tensor, Tensor]:
    def game() -> list[str]:
        start = [f"{cup}={letter}" for cup, letter in zip(CUPS, rng.sample(LETTERS, len(CUPS)), strict=True)]
        return start + [rng.choice(rng.choice([SWAPS, QUESTIONS])) for _ in range(MOVES)]

    return encoded([game() for _ in range(rows)])


def trained(layer: str, steps: int, seed: int) -> seqmix.HybridLM:
    torch.manual_seed(seed)
    sizes = {"vocab_size": len(TOKENS), "hidden_size": 32, "num_heads": 1, "num_layers": 1}
    model, rng = seqmix.HybridLM(seqmix.HybridConfig(**sizes, layer_types=layer)), random.Random(seed)
    optimizer = make_optimizer(model, LR, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, steps))
    for _ in range(steps):
        ids, targets = draw(BATCH_SIZE, rng)
        F.cross_entropy(model(ids).flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--games", type=int, default=2000, help="to test on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs/generated/swaps.png")
    flags = parser.parse_args(argv)

    ids, targets = draw(flags.games, random.Random("test"))
    for layer in ("path", "rope"):
        started = time.process_time()
        model = trained(layer, flags.steps, flags.seed)
        right = (model(ids).argmax(-1) == targets)[targets != UNSCORED].float().mean()
        print(f"{layer}: {right:.1%} of new questions right, {time.process_time() - started:.0f} CPU seconds")
        if layer == "path":
            maps = seqmix.attention_maps(model, encoded([EXAMPLE])[0])
            seqmix.plot_attention_maps(maps, tokens=EXAMPLE).savefig(flags.out, dpi=160)


if __name__ == "__main__":
    main()
