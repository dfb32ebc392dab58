import sys
from pathlib import Path

import pytest
import torch

sys.path.append(str(Path(__file__).parents[1] / "linear"))  # for its oracle's norms and its late writer
sys.path.append(str(Path(__file__).parents[1] / "pipeline"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The same tests hold the references to the contract in CI, and the kernels on a GPU."""
    return request.param
