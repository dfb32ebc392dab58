"""Every tile shape with every cluster and split that the planner may choose for it, forced in turn."""

import pytest
import torch
from oracle import check_linear
from traps import fenced

import warploom as wl
from warploom.gemm import candidates, cost
from warploom.ops import dispatch

pytestmark = pytest.mark.gpu


def plain(m, n, k):
    return (fenced(m, k), fenced(n, k, scale=k**-0.5)), {"out": fenced(m, n, pad=8), "constant_weight": True}


def transposed(m, n, k):
    tensors = (
        fenced(m, k, dtype=torch.half),
        fenced(k, n, dtype=torch.half, scale=k**-0.5).T,
        fenced(n, dtype=torch.half),
    )
    return tensors, {"residual": fenced(m, n, dtype=torch.half)}


def swiglu(m, n, k):
    weights = fenced(n, k, scale=k**-0.5), fenced(n, k, scale=k**-0.5)
    return (fenced(m, k), weights), {"norm": wl.Norm.rms(fenced(k), 1e-5), "activation": "silu", "gated": True}


def unaligned(m, n, k):
    return (fenced(m, k + 1), fenced(n + 1, k + 1, scale=k**-0.5)), {"out": fenced(m, n + 1, dtype=torch.float32)}


def residual(m, n, k):
    return (fenced(m, k), fenced(n, k, scale=k**-0.5), fenced(n)), {"residual": fenced(m, n), "activation": "gelu"}


@pytest.mark.parametrize("case", [plain, residual, transposed, swiglu, unaligned])
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (5, 200, 2056),
        (16, 136, 2056),
        (7, 36008, 904),
        (29, 328, 1096),
        (300, 520, 1096),
        (2100, 4808, 328),
        (1100, 9000, 8),
        (1100, 3584, 328),
    ],
)
def test_every_tiling(monkeypatch, case, m, n, k):
    tensors, options = case(m, n, k)
    choices = []

    def list_them(problem, device):
        choices.extend(candidates.tilings(problem, device))
        return choices[0]

    monkeypatch.setattr(cost, "choose", list_them)
    dispatch._cache.runners.clear()
    wl.linear(*tensors, **options)
    assert choices
    for tiling in choices:
        monkeypatch.setattr(cost, "choose", lambda *_, tiling=tiling: tiling)
        dispatch._cache.runners.clear()
        try:
            check_linear(*tensors, **options)
        except AssertionError as error:
            raise AssertionError(f"{tiling}: {error}") from None
    dispatch._cache.runners.clear()
