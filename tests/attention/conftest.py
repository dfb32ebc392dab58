import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "linear"))  # for its oracle's norms and its late writer
sys.path.append(str(Path(__file__).parents[1] / "pipeline"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
