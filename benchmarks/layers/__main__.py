import sys

from benchmarks.kernels.command import main
from benchmarks.layers.suite import LAYERS

if __name__ == "__main__":
    sys.exit(main(suite=LAYERS))
