import sys
from pathlib import Path

import pytest
import torch

for _folder in "linear", "attention":  # for their fenced tensors, their accuracy rule and the late writer
    sys.path.append(str(Path(__file__).parents[1] / _folder))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
