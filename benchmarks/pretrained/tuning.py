"""Tune a pretrained RoPE model at a longer length: TAPE's position weights against LoRA, on equal tokens."""

import argparse
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from itertools import product

import torch

from benchmarks.harness.flags import positive
from benchmarks.harness.results import Record
from benchmarks.pretrained import command, scoring
from benchmarks.pretrained.command import Setup
from benchmarks.report import markdown_table
from seqmix import HybridLM
from seqmix.distributed.ranks import Ranks
from seqmix.layers.options import positive_float, whole_number
from seqmix.training import loop
from seqmix.training.corpus import Corpus
from seqmix.training.saved import Model
from seqmix.training.vocabulary import tokenized

# TAPE's update reads the MLP's output, which at SmolLM2's first token is hundreds of times its usual size.
# So LoRA's rate wrecks it.
RATES = {"tape": 3e-5, "lora": 1e-3}

_PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj"]


def stretched_layers(model: Model, scaling: str, context: int, length: int) -> list[Record]:
    """The specs of the model's layers, with RoPE scaled from `context` to `length`."""
    specs = list(model.config.mixer_types)
    ropes = [spec for spec in specs if spec["type"] == "rope"]
    if not (isinstance(model, HybridLM) and ropes):
        raise ValueError(
            "the model must be a HybridLM with rope layers, or of a family that load_llama reads"
        )
    if length <= context:
        raise ValueError(f"--length must be over the model's context, {context:,}, got {length:,}")
    if scaling == "none":
        return specs
    if any(spec["rope_scaling"] for spec in ropes):
        raise ValueError("the model's RoPE is already scaled; give --scaling none")
    options = {"rope_type": scaling, "factor": length / context}
    if scaling == "yarn":
        options["original_max_position_embeddings"] = context
    return [{**spec, "rope_scaling": options} if spec["type"] == "rope" else spec for spec in specs]


def adapted(model: HybridLM, specs: Sequence[Record], method: str | None, seed: int, rank: int) -> HybridLM:
    """A copy with these layers. Only the weights that `method` adds can train, and they start inert."""
    torch.manual_seed(seed)
    ropes = [index for index, spec in enumerate(specs) if spec["type"] == "rope"]
    if method == "tape":
        specs = [{**spec, "type": "tape"} if i in ropes else spec for i, spec in enumerate(specs)]
    copy = HybridLM(replace(model.config, layer_types=specs, layer_options=None))
    added = copy.load_state_dict(model.state_dict(), strict=False).missing_keys
    for name, parameter in copy.named_parameters():
        parameter.requires_grad_(name in added)
    if method == "lora":
        import peft

        targets = [f"layers.{index}.mixer.{name}" for index in ropes for name in _PROJECTIONS]
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets), copy
        )
    return copy


def tune(model: HybridLM, corpus: Corpus, plan: loop.Plan, device: torch.device) -> Record:
    """The batches follow from the plan's seed alone, so the methods see the same tokens."""
    weights, losses = [x for x in model.parameters() if x.requires_grad], []
    speed = loop.train(
        model,
        loop.adamw([{"params": weights}], plan.lr, fused=device.type == "cuda"),
        corpus,
        plan,
        Ranks(device),
        done=0,
        checkpoint=lambda step, loss: None,
        progress=lambda loss: None,
        record=lambda step, metrics: losses.append(metrics["loss"]),
    )
    return {"training_losses": losses, "tokens_a_second": speed}


def measure(args: argparse.Namespace, setup: Setup) -> Iterator[Record]:
    context, length, device = setup.context, setup.ends[-1], setup.device
    specs = stretched_layers(setup.model, args.scaling, context, length)
    if "lora" in args.methods and not find_spec("peft"):
        raise ImportError("LoRA needs peft: pip install peft")
    runs = [(x, positive_float(f"--{x}-lr", lr)) for x in args.methods for lr in getattr(args, f"{x}_lr")]
    seeds = [whole_number("--seeds", seed) for seed in args.seeds]
    lengths = sorted({context, (context + length) // 2, length})
    trials = {n: scoring.passkey_trials(setup.vocabulary, n, args.passkeys) for n in lengths}
    corpus = tokenized(io.BytesIO(setup.text), io.BytesIO(), setup.vocabulary, length, max_held_out=0)

    def score(model: HybridLM) -> Record:
        found = {str(n): [scoring.retrieves(model, trial) for trial in trials[n]] for n in lengths}
        return {"losses": scoring.span_losses(model, setup.windows, setup.ends), "passkeys": found}

    untuned = {"untuned": setup.model.config.mixer_types}
    if args.scaling != "none":
        untuned[f"untuned, {args.scaling} scaling"] = specs
    for name, layers in untuned.items():
        yield {"name": name} | score(adapted(setup.model, layers, None, 0, args.rank).to(device))
    for seed, (method, lr) in product(seeds, runs):  # by seed, so that a stopped run has both methods
        model = adapted(setup.model, specs, method, seed, args.rank).to(device)
        row = {"name": method, "lr": lr, "seed": seed}
        row["trained_weights"] = sum(x.numel() for x in model.parameters() if x.requires_grad)
        plan = loop.Plan(args.steps, args.batch_size, lr, seed, checkpoint_every=args.steps)
        try:
            row |= tune(model, corpus, plan, device) | score(model)
        except FloatingPointError as error:
            row["error"] = str(error)
        yield row


def table(run: Record) -> str:
    flags, rows = run["flags"], run["rows"]
    scores = [*scoring.span_names(run["ends"]), *(f"passkey at {n}" for n in rows[0]["passkeys"])]
    lines = [["", "weights tuned", "rate", "seed", *scores]]
    for row in sorted(rows, key=lambda row: (row["name"], row["lr"]) if "lr" in row else ("", 0)):
        cells = ["diverged"] * len(scores)
        if "losses" in row:
            cells = [f"{x:,.2f}" for x in scoring.perplexities(row["losses"])]
            cells += [f"{sum(found)} of {len(found)}" for found in row["passkeys"].values()]
        tuned = (
            [f"{row['trained_weights']:,}", f"{row['lr']:g}", str(row["seed"])] if "lr" in row else [""] * 3
        )
        lines.append([row["name"], *tuned, *cells])
    scaling = "no" if flags["scaling"] == "none" else flags["scaling"]
    return (
        f"{command.caption(run)} Tuning takes {flags['steps']:,} steps of {flags['batch_size']} x "
        f"{run['ends'][-1]:,} tokens, with {scaling} scaling of RoPE. LoRA has rank {flags['rank']}, on the "
        f"four projections of attention.\n\n{markdown_table(lines)}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.new_parser("tuning", __doc__)
    add = parser.add_argument
    add("--methods", choices=RATES, nargs="+", default=list(RATES), help="default: both")
    add("--scaling", choices=("linear", "yarn", "none"), default="linear", help="of RoPE (default: linear)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="default: 0 1 2")
    for method, lr in RATES.items():
        add(f"--{method}-lr", type=float, nargs="+", default=[lr], help=f"a run for each (default: {lr:g})")
    add("--steps", type=positive(int), default=60, help="default: %(default)s")
    add("--batch-size", type=positive(int), default=1, help="sequences of --length a step (default: 1)")
    add("--rank", type=positive(int), default=8, help="LoRA's (default: %(default)s)")
    add("--passkeys", type=positive(int), default=20, help="trials at each of three lengths (default: 20)")
    command.main("pretrained_tuning", parser, measure, table, argv)


if __name__ == "__main__":
    main()
