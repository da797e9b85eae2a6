"""Compile one call's kernels for a GPU that is not here, and print what each needs of it as JSON lines.

    python -m tests.kernels.offline 90 path_attention bfloat16 128 128

The arguments are a compute capability, then an op, a precision and head sizes as in calls.py. The call has
every option, unless ``bare`` follows.
"""

import json
import sys

from tests.kernels.calls import Call
from tests.kernels.compiler import GPUS, assemble, record


def main(capability, op, precision, key_size, value_size, options="full"):
    call = Call(op, precision, int(key_size), int(value_size), full=options == "full")
    for variant in record(GPUS[int(capability)], call):
        print(json.dumps({"kernel": variant.source.name, **assemble(variant)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
