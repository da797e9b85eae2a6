"""A training step and generation of a random Qwen3.5-0.8B, stock and on seqmix, with the same bf16 weights.

The sides are `stock`, on transformers' own PyTorch code; `fla`, that on flash-linear-attention; `speed_up`
and `swapped`. Each is first compared with the stock model in float32. Exits with 1 if one fails.
"""

import argparse
import contextlib
import copy
import functools
import gc
import inspect
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks import report
from benchmarks.harness import results, timing, warmup
from benchmarks.harness.parts import choose, exit_status, run_parts
from benchmarks.harness.results import Record
from seqmix.testing.accuracy import relative_error

SIDES = {
    "stock": "stock",
    "fla": "stock with flash-linear-attention",
    "speed_up": "`speed_up()`",
    "swapped": "`swap_mixers`",
}
# The relative error of the logits beyond which a side is wrong, and is not timed.
LIMIT = 0.1
REPEATS = 3
TURNS = 11
TUNE_MS = 12
WARM_UP_PROCESSES = 12
_DELTA_RULES = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")


@dataclass(frozen=True)
class Shape:
    device: str = "cuda"
    layers: int = 24
    vocab_size: int = 248_320
    hidden_size: int = 1024
    batch: int = 3  # The stock model without flash-linear-attention nearly fills 80 GB.
    length: int = 2048
    prompts: int = 8
    prompt_length: int = 512
    new_tokens: int = 17


TRIAL = Shape("cpu", 4, 32, 64, batch=1, length=8, prompts=1, prompt_length=4, new_tokens=2)


@functools.cache
def stock_model(shape: Shape) -> Any:
    from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

    width = shape.hidden_size
    config = Qwen3_5TextConfig(
        vocab_size=shape.vocab_size,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_hidden_layers=shape.layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=width // 4,
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 16),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), width // 8),
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device(shape.device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def model_of(side: str, shape: Shape) -> Any:
    """A copy of the model, to be called while `running(side)`."""
    from seqmix.integrations.transformers import swap_mixers

    gc.collect()  # the last side's copy
    model = copy.deepcopy(stock_model(shape))
    return swap_mixers(model) if side == "swapped" else model


@contextlib.contextmanager
def running(side: str) -> Iterator[None]:
    """Give transformers' own layers the delta rule of `side`."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

    from seqmix.integrations.transformers import speed_up, undo_speed_up

    with contextlib.ExitStack() as stack:
        if side == "stock":
            plain = {name: inspect.unwrap(getattr(stock, name)) for name in _DELTA_RULES}
            stack.enter_context(mock.patch.multiple(stock, **plain))
        elif side == "fla":
            import fla  # noqa: F401  # Without it, transformers would run its own code.

            os.environ["FLA_FLASH_QLA"] = "0"
            timing.set_autotune_duration(TUNE_MS)
        elif side == "speed_up":
            speed_up()
            stack.callback(undo_speed_up)
        yield


def draw(shape: Shape, *size: int) -> Tensor:
    return torch.randint(shape.vocab_size, size, generator=torch.Generator().manual_seed(0)).to(shape.device)


def train_step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor) -> Tensor:
    """Return the first row's last logits."""
    out = model(ids, labels=ids, use_cache=False)
    loss, last = out.loss, out.logits[0, -1].detach().clone()
    del out
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return last


def generate(model: Any, ids: Tensor, tokens: int, **keywords: Any) -> Any:
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **keywords)


def checked_error(logits: Tensor, ids: Tensor, shape: Shape) -> float:
    """Of the `logits` that follow the one row `ids`."""
    model = model_of("stock", shape).float()
    with running("stock"), torch.no_grad():
        error = relative_error(logits, model(ids[None], logits_to_keep=1).logits[0, -1])
    if not error <= LIMIT:
        raise ValueError(f"the logits are off by {error:.2g}")
    return error


def wall_ms(call: Callable[[], object], shape: Shape, repeats: int = REPEATS) -> float:
    """The median, with the host's time and the device's."""
    times = []
    for _ in range(repeats if shape.device == "cuda" else 1):
        torch.get_device_module(shape.device).synchronize()
        start = time.perf_counter()
        call()
        torch.get_device_module(shape.device).synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times)


def training(side: str, shape: Shape, measure: bool = True) -> Record:
    ids, model = draw(shape, shape.batch, shape.length), model_of(side, shape)
    with running(side):
        optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6, fused=True)
        step = partial(train_step, model, optimizer, ids)
        last = step()
        if not measure:
            return {}
        figures = {"error": checked_error(last, ids[0], shape), "peak_bytes": None}
        step()
        if shape.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
            step()
            figures["peak_bytes"] = torch.cuda.max_memory_allocated() - held
        return figures | {"ms": wall_ms(step, shape), "parameters": model.num_parameters()}


def generation(sides: Sequence[str], shape: Shape, measure: bool = True) -> Record:
    """The sides take turns, since a host's speed drifts within seconds. Each gets a time for each turn."""
    ids = draw(shape, shape.prompts, shape.prompt_length)
    models = {side: model_of(side, shape).eval() for side in sides}
    figures: Record = {}
    for side, model in models.items():
        with running(side):
            out = generate(model, ids, shape.new_tokens, output_logits=True, return_dict_in_generate=True)
        if measure:
            error = checked_error(out.logits[-1][0], out.sequences[0, :-1], shape)
            figures[side] = {"error": error, "prompt_ms": [], "token_ms": []}
    for side in list(figures) * TURNS:
        with running(side):
            calls = (partial(generate, models[side], ids, n) for n in (1, shape.new_tokens))
            prompt, whole = (wall_ms(call, shape, repeats=1) for call in calls)
        figures[side]["prompt_ms"].append(prompt)
        figures[side]["token_ms"].append((whole - prompt) / (shape.new_tokens - 1))
    return figures


def _training_cells(part: Record) -> list[str]:
    if "ms" not in part:
        return [""] * 3
    peak = "" if part["peak_bytes"] is None else f"{part['peak_bytes'] / 2**30:.1f}"
    return [f"{part['ms']:.1f}", peak, f"{part['error']:.3f}"]


def _generation_cells(part: Record, side: str) -> list[str]:
    if side not in part:
        return [""] * 3
    times = [f"{statistics.median(part[side][name]):.1f}" for name in ("prompt_ms", "token_ms")]
    return [*times, report.ratio_in_turns(part[side]["token_ms"], part["fla"]["token_ms"])]


def page(run: Record) -> str:
    shape, parts = run["shape"], run["parts"]
    rows = [
        ["", "training step, ms", "its peak, GiB", "error", "prompts, ms", "a new token, ms", "its ratio"]
    ]
    for side, title in SIDES.items():
        trained, generated = parts.get(f"train-{side}", {}), parts.get("generate", {})
        if any(cells := _training_cells(trained) + _generation_cells(generated, side)):
            rows.append([title, *cells])
    setting = (
        f"{report.machine_line(run)} A step is forward, backward and AdamW in bf16 on {shape['batch']} x "
        f"{shape['length']} tokens, and its peak is above the weights and the optimiser. The error is that "
        f"of its logits, relative to the stock model's in float32. `generate` adds {shape['new_tokens']} "
        f"tokens to {shape['prompts']} x {shape['prompt_length']}, on each side in turn. The last column is "
        "a token's time over flash-linear-attention's in the same turn: the median, the least and the most."
    )
    failures = [f"- `{name}: {part['reason']}`" for name, part in parts.items() if part["status"] != "ok"]
    return "\n\n".join(filter(None, [setting, report.markdown_table(rows), "\n".join(failures)])) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.qwen", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="glob patterns of: generate; train-SIDE (default: all)")
    add("--out", type=Path, help="the JSON file to write (default: a new one in benchmarks/results)")
    add("--table", type=Path, help="a Markdown file for the table, which is also printed")
    add("--from", dest="source", type=Path, metavar="JSON", help="measure nothing: make this run's table")
    add("--timeout", type=float, default=180, help="seconds for the warm-up or a part (default: %(default)s)")
    add("--trial", action="store_true", help="try the command on the CPU, at tiny sizes")
    args = parser.parse_args(argv)
    parts: dict[str, Callable[..., Record]] = {"generate": partial(generation, list(SIDES))}
    # The slowest side comes last, so that a run which is cut short has the others.
    parts |= {f"train-{side}": partial(training, side) for side in reversed(SIDES)}
    try:
        chosen = choose(parts, args.parts)
    except ValueError as error:
        parser.error(str(error))

    if args.source:
        if not args.source.is_file() or (run := results.load(args.source)).get("suite") != "qwen":
            parser.error(f"{args.source} is not a result file of this benchmark")
    else:
        if not args.trial and not torch.cuda.is_available():
            parser.error("no CUDA device; to try the command without one, add --trial")
        shape = TRIAL if args.trial else Shape()
        if not args.trial:
            small, start = replace(shape, layers=4, vocab_size=256, new_tokens=4), time.monotonic()
            jobs = [
                warmup.Job(name, partial(parts[name], small, False)) for name in chosen if "stock" not in name
            ]
            kernels = warmup.warm(jobs, min(WARM_UP_PROCESSES, os.cpu_count() or 1), args.timeout)
            print(f"warm-up: {kernels} Triton kernels in {time.monotonic() - start:.0f} s", flush=True)
        run = results.environment(torch.device(shape.device))
        run["versions"]["transformers"] = metadata.version("transformers")
        run |= {"suite": "qwen", "shape": asdict(shape), "parts": {}}
        path = args.out or results.default_path("qwen", run)
        run_parts({name: partial(parts[name], shape) for name in chosen}, run, path, args.timeout)
    print(page(run))
    if args.table:
        args.table.write_text(page(run))
    return exit_status(run)


if __name__ == "__main__":
    sys.exit(main())
