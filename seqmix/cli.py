"""The `seqmix` command line: arguments in, exit status out."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

import seqmix
from seqmix import flags
from seqmix.check import command as check
from seqmix.ops.backends import BACKENDS
from seqmix.testing import cases
from seqmix.training import command, export, generate, loop, sampling
from seqmix.training.conversion import command as convert
from seqmix.training.conversion import settings
from seqmix.training.failures import CommandError
from seqmix.training.text import DEFAULT_FIELD

_DEVICE_HELP = "cpu, cuda, cuda:1, ... (default: cuda if there is one, else cpu)"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    name, run = arguments.pop("command"), arguments.pop("run")
    try:
        run(**arguments)
    except CommandError as error:
        print(f"seqmix {name}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"seqmix {name}: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="seqmix", description=seqmix.__doc__)
    parser.add_argument("--version", action="version", version=f"seqmix {seqmix.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags, summary in (
        ("train", _add_train, "train a byte-level language model, report its held-out loss and save it"),
        ("convert", _add_convert, "convert a trained model's RoPE layers to PaTH"),
        ("generate", _add_generate, "continue a prompt with a saved model"),
        ("export", _add_export, "turn a run's latest checkpoint into a model folder"),
        ("check", _add_check, "compare every kernel that this device would use with float64"),
    ):
        sentence = f"{summary[0].upper()}{summary[1:]}."
        add_flags(commands.add_parser(name, help=summary, description=sentence, allow_abbrev=False))
    return parser


def _add_check(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=check.run)
    parser.add_argument("--device", help=_DEVICE_HELP)
    add_list = partial(parser.add_argument, nargs="+", action="extend")
    add_list("--op", dest="ops", choices=cases.OPS, metavar="OP", help="%(choices)s (default: all)")
    add_list("--dtype", dest="dtypes", choices=cases.DTYPES, help="(default: all)")
    add_list(
        "--head-size",
        dest="head_sizes",
        type=flags.integer(1),
        metavar="N",
        help=f"for keys and values, in every pairing (default: {' '.join(map(str, check.GPU_HEAD_SIZES))}; "
        f"on a CPU {' '.join(map(str, check.CPU_HEAD_SIZES))})",
    )
    parser.add_argument(
        "--processes",
        type=flags.integer(1),
        metavar="N",
        help="cases to run at once (default: as many as fit)",
    )


def _add_convert(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=convert.run)
    add = parser.add_argument
    add(
        "model",
        type=flags.name_or_path,
        metavar="MODEL",
        help="a seqmix folder, or a Llama, Mistral or Qwen3 model's name or folder",
    )
    add("--to", metavar="TYPE", help=f"{' or '.join(settings.TARGETS)} (default: {settings.Settings.to})")
    add(
        "--layers",
        type=flags.indices,
        metavar="LIST",
        help='the layers to convert, from 0, such as "0,4-7" (default: every rope layer)',
    )
    _add_text(parser, default=None)
    add("--out", type=flags.path, required=True, metavar="DIR", help="where to save")
    add("--device", help=_DEVICE_HELP)
    add(
        "--dtype",
        choices=settings.DTYPES,
        help="to compute in (default: bfloat16 on a GPU that has it, else float32)",
    )
    add("--seed", type=flags.integer(0), metavar="N", help="for new weights and batches (default: 0)")
    _add_checkpoints(parser)
    _add_sizes(
        parser,
        settings.default_settings("cpu"),
        settings.default_settings("cuda"),
        seq_len=(flags.integer(1), "tokens a sequence"),
        batch_size=(flags.integer(1), "sequences a step"),
        held_out=(flags.integer(1), "the most tokens to hold out"),
        match_steps=(flags.integer(0), "steps to match each layer's output"),
        distil_steps=(flags.integer(0), "steps to match the teacher's predictions"),
        train_steps=(flags.integer(0), "steps of ordinary training, of every weight"),
        **{f"{stage}_lr": (flags.rate, f"peak learning rate to {stage}") for stage in settings.STAGES},
    )


def _add_export(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=export.run)
    parser.add_argument(
        "folder", type=flags.path, metavar="DIR", help="the --out of `seqmix train` or `convert`"
    )
    parser.add_argument(
        "--out", type=flags.path, required=True, metavar="DIR", help="where to save the model"
    )


def _add_generate(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=generate.run)
    add = parser.add_argument
    add("folder", type=flags.path, metavar="DIR", help="a folder that train, convert or HybridLM.save wrote")
    add("--prompt", required=True, metavar="TEXT", help="the text to continue")
    add(
        "--max-new-tokens",
        type=flags.integer(0),
        default=500,
        metavar="N",
        help="tokens to add (default: %(default)s)",
    )
    add(
        "--temperature",
        type=float,
        default=sampling.DEFAULT_TEMPERATURE,
        metavar="T",
        help="0 takes the likeliest token (default: %(default)s)",
    )
    add("--top-k", type=flags.integer(1), metavar="N", help="sample from the N likeliest tokens")
    add("--top-p", type=float, metavar="P", help="sample from the fewest tokens that hold probability P")
    add("--seed", type=flags.integer(0), metavar="N", help="to repeat a sample (default: a new one each run)")
    add("--device", help=_DEVICE_HELP)


def _add_train(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=command.run)
    parser.add_argument(
        "--layers",
        default=command.DEFAULT_LAYERS,
        metavar="PATTERN",
        help=f'layer types that repeat to fill the model, such as "gated_deltanet*3,path_fox"; '
        f"choose from {', '.join(seqmix.layer_types())} (default: %(default)s)",
    )
    _add_text(parser, default="this Python's standard library")
    parser.add_argument(
        "--out",
        type=flags.path,
        default="runs/model",
        metavar="DIR",
        help="where to save (default: %(default)s)",
    )
    parser.add_argument("--device", help=_DEVICE_HELP)
    parser.add_argument(
        "--backend", choices=BACKENDS, default="auto", help="implementation of the ops (default: %(default)s)"
    )
    parser.add_argument(
        "--seed",
        type=flags.integer(0),
        default=0,
        metavar="N",
        help="for weights and batches (default: %(default)s)",
    )
    _add_checkpoints(parser)

    add = parser.add_argument_group("several processes", "For `torchrun ... -m seqmix train`.").add_argument
    add("--shard", action="store_true", help="shard the model and optimiser with FSDP2 (default: DDP)")
    add(
        "--context-parallel", type=flags.integer(1), metavar="N", help="spread each sequence over N processes"
    )

    _add_sizes(
        parser,
        command.CPU_SIZES,
        command.GPU_SIZES,
        steps=(flags.integer(1), "optimiser steps"),
        hidden_size=(flags.integer(1), "width of the model"),
        num_heads=(flags.integer(1), "heads a layer; the default follows --hidden-size"),
        num_layers=(flags.integer(1), "blocks; the default is rounded up to whole patterns"),
        seq_len=(flags.integer(1), "bytes a sequence"),
        batch_size=(flags.integer(1), "sequences a step, over all processes"),
        lr=(flags.rate, "peak learning rate"),
    )


def _add_text(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--text",
        type=flags.path,
        nargs="+",
        action="extend",
        metavar="PATH",
        required=default is None,
        help="text or JSON Lines files, or folders of them" + (f" (default: {default})" if default else ""),
    )
    parser.add_argument(
        "--text-field",
        default=DEFAULT_FIELD,
        metavar="NAME",
        help="the field that holds the text in JSON Lines (default: %(default)s)",
    )


def _add_checkpoints(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("checkpoints").add_argument
    add(
        "--checkpoint-every",
        type=flags.integer(1),
        default=loop.DEFAULT_CHECKPOINT_EVERY,
        metavar="N",
        help="steps between checkpoints (default: %(default)s)",
    )
    add("--resume", action="store_true", help="go on from the checkpoint in --out, if there is one")


def _add_sizes(
    parser: argparse.ArgumentParser, cpu: object, gpu: object, **sizes: tuple[Callable[[str], float], str]
) -> None:
    group = parser.add_argument_group("sizes", "Defaults are for a CPU / a CUDA GPU.")
    for name, (parse, meaning) in sizes.items():
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=parse,
            metavar="RATE" if parse is flags.rate else "N",
            help=f"{meaning} ({getattr(cpu, name)} / {getattr(gpu, name)})",
        )
