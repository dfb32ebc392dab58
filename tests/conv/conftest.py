import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "linear"))  # for its fenced tensors, accuracy rule and graph helpers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
