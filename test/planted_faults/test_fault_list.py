# Owner(s): ["module: cuda graphs"]
"""plant.py is too slow for CI. This keeps its list in step with the sources."""

from pathlib import Path

from faults import FAULTS

from torch.testing._internal.common_utils import run_tests, TestCase


REPO = Path(__file__).resolve().parents[2]


class TestFaultList(TestCase):
    def test_each_fault_has_one_place_and_a_suite(self):
        for fault in FAULTS:
            self.assertEqual(
                (REPO / fault.file).read_text().count(fault.right), 1, fault.name
            )
            self.assertTrue((REPO / fault.suite).exists(), fault.name)


if __name__ == "__main__":
    run_tests()
