"""Importing this lets a benchmark import the code that it shares with the tests."""

import sys
from pathlib import Path

HELPERS = Path(__file__).parents[1] / "tests" / "helpers"
sys.path.append(str(HELPERS))
