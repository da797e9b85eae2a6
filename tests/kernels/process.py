"""Triton chooses between its interpreter and its compiler on import, so compiling needs a new process."""

import json
import os
import subprocess
import sys
from pathlib import Path


def json_lines(module, *arguments):
    """What ``module`` prints when it runs as a script, outside the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *arguments]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]
