"""The modules of which a snapshot would give other results."""

import pytest
import torch
from torch.nn.utils import prune

import warploom as wl


def test_there_is_no_constructor():
    with pytest.raises(TypeError, match=r"made by wl\.LSTM\.from_torch"):
        wl.LSTM(4, 6, batch_first=True)


def test_a_subclass_with_its_own_forward():
    class Residual(torch.nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0] + x

    with pytest.raises(TypeError, match="Residual with a forward of its own"):
        wl.LSTM.from_torch(Residual(4, 4))


def test_a_pruned_weight_is_refused_until_it_is_a_parameter():
    saved, loaded = (prune.l1_unstructured(torch.nn.LSTM(4, 6), "weight_hh_l0", 0.5) for _ in range(2))
    loaded.load_state_dict(saved.state_dict())
    with pytest.raises(ValueError, match="weight_hh_l0 is computed by a hook"):
        wl.LSTM.from_torch(loaded)
    x = torch.randn(5, 3, 4)
    torch.testing.assert_close(wl.LSTM.from_torch(prune.remove(loaded, "weight_hh_l0"))(x), saved(x))
