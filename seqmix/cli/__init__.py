"""The `seqmix` command line: arguments in, exit status out. Nothing outside this package prints."""

import io
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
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
    name = " ".join(["seqmix", *(word for word in arguments[:1] if word in _COMMANDS)])
    command = _command(name, arguments)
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


def _command(name: str, arguments: list[str]) -> Any:
    try:
        with redirect_stderr(io.StringIO()) as box:
            return tyro.extras.subcommand_cli_from_dict(
                _COMMANDS,
                prog="seqmix",
                description=f"{seqmix.__doc__} `seqmix --version` prints the version.",
                args=arguments,
                config=(tyro.conf.DisallowNone, tyro.conf.FlagCreatePairsOff),
            )
    except SystemExit as stop:
        if stop.code:
            print(f"{name}: error: {_unboxed(box.getvalue())}; see {name} --help", file=sys.stderr)
        raise


def _unboxed(box: str) -> str:
    """tyro's error on one line, without its colours, frame, title and footer, or the flags' own help."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", box).partition("For full helptext")[0]
    lines = [line.strip("│|") for line in plain.splitlines()[1:]]
    sections = re.split(r"[─-]{8,}", " ".join(line for line in lines if not line.startswith(" " * 8)))
    return "; ".join(" ".join(section.split()).rstrip(".") for section in sections if section.strip())
