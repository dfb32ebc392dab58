"""Importing this makes the other folders' oracles importable."""

import sys
from pathlib import Path

for _folder in "", "linear", "weights", "attention", "moe", "conv", "voxels":
    sys.path.append(str(Path(__file__).parents[1] / _folder))
