"""Tune a pretrained RoPE model at a longer length: TAPE's position weights against LoRA, on equal tokens."""

import argparse
import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product

import torch
from torch import Tensor

from benchmarks.harness.flags import positive
from benchmarks.harness.results import Record
from benchmarks.pretrained import command, scoring
from benchmarks.pretrained.command import Row, Setup
from benchmarks.report import markdown_table
from seqmix import HybridLM
from seqmix.distributed.ranks import Ranks
from seqmix.layers import TAPEAttention
from seqmix.layers.options import positive_float, whole_number
from seqmix.training import loop
from seqmix.training.corpus import Corpus
from seqmix.training.saved import Model
from seqmix.training.vocabulary import tokenized

METHODS, RATES = ("tape", "lora"), [1e-3, 3e-3]

SCALINGS = ("linear", "yarn")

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


@torch.no_grad()
def calibrated_groups(model: HybridLM, ids: Tensor) -> list[Record]:
    """The optimiser's groups. Each TAPE layer's `x_proj`, and its rate, are divided by the size of its input.

    That input is the MLP's output, with no norm, as in the authors' code. In a trained model its RMS varies
    by layer, and is in the hundreds at the first token of some. That token is most heads' sink, so an update
    that suits the others wrecks attention. The size is the largest RMS of any token of `ids`.
    """
    groups: list[Record] = []

    def calibrate(mixer: torch.nn.Module, inputs: tuple[Tensor]) -> None:
        size = max(inputs[0].float().square().mean(-1).max().sqrt().item(), 1)
        groups.append({"params": [mixer.x_proj.weight.div_(size)], "lr_scale": 1 / size})

    tapes = [module for module in model.modules() if isinstance(module, TAPEAttention)]
    hooks = [tape.position_mixer.register_forward_pre_hook(calibrate) for tape in tapes]
    if hooks:
        with loop.autocast(ids.device):
            model.backbone(ids)
    for hook in hooks:
        hook.remove()
    scaled = {id(group["params"][0]) for group in groups}
    return [{"params": [x for x in model.parameters() if x.requires_grad and id(x) not in scaled]}, *groups]


def tune(model: HybridLM, corpus: Corpus, plan: loop.Plan, device: torch.device) -> Record:
    """The batches follow from the plan's seed alone, so the methods see the same tokens."""
    first = corpus.sample(plan.batch_size, plan.seed, 1)[:, :-1].long().to(device)
    groups, losses = calibrated_groups(model, first), []
    speed = loop.train(
        model,
        loop.adamw(groups, plan.lr, fused=device.type == "cuda"),
        corpus,
        plan,
        Ranks(device),
        done=0,
        checkpoint=lambda step, loss: None,
        progress=lambda loss: None,
        record=lambda step, metrics: losses.append(metrics["loss"]),
    )
    return {"training_losses": losses, "tokens_a_second": speed}


def rows(args: argparse.Namespace, setup: Setup) -> list[Row]:
    context, length, device = setup.context, setup.ends[-1], setup.device
    specs = stretched_layers(setup.model, args.scaling, context, length)
    if "lora" in args.methods and not find_spec("peft"):
        raise ImportError("LoRA needs peft: pip install peft")
    runs = [(x, positive_float(f"--{x}-lr", lr)) for x in args.methods for lr in getattr(args, f"{x}_lr")]
    seeds = [whole_number("--seeds", seed) for seed in args.seeds]
    lengths = _passkey_lengths(context, length)
    trials = {n: scoring.passkey_trials(setup.vocabulary, n, args.passkeys) for n in lengths}
    corpus = tokenized(io.BytesIO(setup.text), io.BytesIO(), setup.vocabulary, length, max_held_out=0)

    def score(model: HybridLM) -> Record:
        found = {str(n): [scoring.retrieves(model, trial) for trial in trials[n]] for n in lengths}
        return {"losses": scoring.span_losses(model, setup.windows, setup.ends), "passkeys": found}

    def untuned(layers: Sequence[Record]) -> Record:
        return score(adapted(setup.model, layers, None, 0, args.rank).to(device))

    def tuned(method: str, lr: float, seed: int) -> Record:
        model = adapted(setup.model, specs, method, seed, args.rank).to(device)
        weights = sum(x.numel() for x in model.parameters() if x.requires_grad)
        plan = loop.Plan(args.steps, args.batch_size, lr, seed, checkpoint_every=args.steps)
        return {"trained_weights": weights} | tune(model, corpus, plan, device) | score(model)

    found: list[Row] = [({"name": "untuned"}, partial(untuned, setup.model.config.mixer_types))]
    for scaling in SCALINGS if args.scaling != "none" else ():
        layers = stretched_layers(setup.model, scaling, context, length)
        found.append(({"name": f"untuned, {scaling} scaling"}, partial(untuned, layers)))
    # By seed and then by rate, so that a stopped run has both methods.
    for seed, (method, lr) in product(seeds, sorted(runs, key=lambda run: run[1])):
        found.append(({"name": method, "lr": lr, "seed": seed}, partial(tuned, method, lr, seed)))
    return found


def table(run: Record) -> str:
    flags, spans = run["flags"], scoring.span_names(run["ends"])
    scores = [*spans, *(f"passkey at {n}" for n in _passkey_lengths(run["context"], run["ends"][-1]))]
    lines = [["", "weights tuned", "rate", "seed", *scores]]
    for row in sorted(run["rows"], key=lambda row: (row["name"], row["lr"]) if "lr" in row else ("", 0)):
        if "error" in row:
            cells = [command.no_figures(row)] * len(scores)
        else:
            cells = [f"{x:,.2f}" for x in scoring.perplexities(row["losses"])]
            cells += [f"{sum(found)} of {len(found)}" for found in row["passkeys"].values()]
        forms = {"trained_weights": ",", "lr": "g", "seed": "d"}
        tuned = [format(row[key], form) if key in row else "" for key, form in forms.items()]
        lines.append([row["name"], *tuned, *cells])
    scaling = "no" if flags["scaling"] == "none" else flags["scaling"]
    return (
        f"{command.caption(run)} Tuning takes {flags['steps']:,} steps of {flags['batch_size']} x "
        f"{run['ends'][-1]:,} tokens, with {scaling} scaling of RoPE. LoRA has rank {flags['rank']}, on the "
        "four projections of attention. TAPE's `x_proj` and its rate are divided by the largest RMS of its "
        f"input in the first batch. Every rate that was tried is shown.\n\n{markdown_table(lines)}"
    )


def _passkey_lengths(context: int, length: int) -> list[int]:
    return sorted({context, (context + length) // 2, length})


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.new_parser("tuning", __doc__)
    add = parser.add_argument
    add("--methods", choices=METHODS, nargs="+", default=METHODS, help="default: both")
    add("--scaling", choices=(*SCALINGS, "none"), default="linear", help="of RoPE (default: linear)")
    add("--seeds", type=int, nargs="+", default=[0, 1], help="default: 0 1")
    for method in METHODS:
        add(f"--{method}-lr", type=float, nargs="+", default=RATES, help="a run each (default: %(default)s)")
    add("--steps", type=positive(int), default=40, help="default: %(default)s")
    add("--batch-size", type=positive(int), default=1, help="sequences of --length a step (default: 1)")
    add("--rank", type=positive(int), default=8, help="LoRA's (default: %(default)s)")
    add("--passkeys", type=positive(int), default=10, help="trials at each of three lengths (default: 10)")
    command.main("pretrained_tuning", parser, rows, table, argv, ("methods", "seeds", "tape_lr", "lora_lr"))


if __name__ == "__main__":
    main()
