"""Run the tests of every swapped family, and write their outcomes as the manual's table."""

import sys
from pathlib import Path

import pytest

from benchmarks import report
from seqmix.integrations.families import FAMILIES

PAGE = report.FOLDER / "families.md"
_SWAP = "tests/integrations/test_swap_families.py"
COLUMNS = {
    "logits, gradients": f"{_SWAP}::test_logits_and_gradients",
    "packed training": f"{_SWAP}::test_packed_training",
    "cached generation": f"{_SWAP}::test_cached_generation",
    "assisted decoding": f"{_SWAP}::test_assisted_decoding",
    "PaTH, saved and loaded": f"{_SWAP}::test_path_saves_and_loads",
    "`seqmix convert`": "tests/training/test_conversion_swapped.py::test_conversion",
}


def table(outcome):
    """`outcome` maps a test's id to its cell."""
    rows = [
        [family.title, f"`{name}`", *(outcome(f"{test}[{name}]") for test in COLUMNS.values())]
        for name, family in FAMILIES.items()
    ]
    return report.markdown_table([["family", "`model_type`", *COLUMNS], *rows]) + "\n"


class Outcomes:
    def __init__(self):
        self.by_test = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.by_test[report.nodeid] = report.outcome


if __name__ == "__main__":
    outcomes, root = Outcomes(), Path(__file__).parents[2]
    status = pytest.main(["-q", "-m", "", *(f"{root}/{test}" for test in COLUMNS.values())], [outcomes])
    PAGE.write_text(table(lambda test: outcomes.by_test.get(test, "not run")))
    sys.exit(status)
