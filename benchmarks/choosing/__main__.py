import sys

from benchmarks.choosing.command import main

if __name__ == "__main__":
    sys.exit(main())
