"""The `seqmix` command line: arguments in, exit status out. Nothing outside this package prints."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import tyro

import seqmix
from seqmix.cli.check import Check
from seqmix.cli.convert import Convert
from seqmix.cli.export import Export
from seqmix.cli.flags import parsed
from seqmix.cli.generate import Generate
from seqmix.cli.train import Train

_COMMANDS: dict[str, Any] = {
    kind.__name__.lower(): kind for kind in (Train, Convert, Generate, Export, Check)
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments == ["--version"]:
        print(f"seqmix {seqmix.__version__}")
        raise SystemExit(0)
    command = tyro.extras.subcommand_cli_from_dict(
        _COMMANDS,
        prog="seqmix",
        description=f"{seqmix.__doc__} `seqmix --version` prints the version.",
        args=arguments,
        config=(tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff),
    )
    name = f"seqmix {arguments[0]}"
    try:
        parsed(command).run()
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print(f"{name}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        return 130
    return 0
