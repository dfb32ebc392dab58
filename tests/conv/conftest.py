import sys
from pathlib import Path

import pytest
import torch

for _folder in "linear", "gemm":  # for their fenced tensors, accuracy rule, graph helpers and view of a launch
    sys.path.append(str(Path(__file__).parents[1] / _folder))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
