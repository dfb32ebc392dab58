"""Every tile shape with every cluster and split that the planner may choose for it, forced in turn."""

import pytest
import torch
from conv_oracle import assert_same, layer, operator, run, sums, whole

from warploom.gemm import candidates, cost
from warploom.ops import dispatch


def windows(device, batch, size, filters, channels=192, window=3, stride=1):
    x, weight, bias = layer(device, batch, channels, size, size + 2, filters, window, window)
    exact = sums(torch.float64, x, weight, stride, window // 2) + bias[:, None, None]
    return (x, weight, bias, stride, window // 2), {}, exact


def gathered(device, batch, size, filters):
    return windows(device, 16 * batch, size, filters, 64, stride=9)


def stem(device, batch, size, filters):
    return windows(device, batch, 2 * size, filters, 3, 7, 2)


def with_residual(device, batch, size, filters):
    """Also a 1 x 1 window, which the plain product takes, and a K that ends within a step."""
    given, _, exact = windows(device, batch, size, filters, 520, 1)
    residual = whole(device, *exact.shape, low=-99, high=99)
    return given, {"residual": residual, "activation": "relu"}, (exact + residual).relu()


def in_bytes(device, batch, size, filters):
    """Also taps of half a line, an odd number of them."""
    x = whole(device, batch, 192, size, size + 2, dtype=torch.uint8, low=0, high=255)
    weight = whole(device, filters, 192, 3, 3, dtype=torch.int8)
    h = sums(torch.float64, x, weight, 1, 1)
    residual = whole(device, *h.shape, dtype=torch.int8, low=-128, high=127)
    options = {"residual": residual, "residual_scale": 64.0, "out_scale": 2**-7, "out_dtype": torch.int8}
    return (x, weight, None, 1, 1), options, ((h + residual * 64.0) / 128).round().clamp(-128, 127)


CASES = pytest.mark.parametrize("case", [windows, gathered, stem, with_residual, in_bytes])


@CASES
def test_the_reference_passes_each_case(case):
    given, options, exact = case("cpu", 1, 7, 48)
    assert_same(run(operator, *given, **options), exact)


@pytest.mark.gpu
@CASES
@pytest.mark.parametrize(("batch", "size", "filters"), [(1, 7, 48), (3, 13, 272), (23, 41, 336)])
def test_every_tiling(monkeypatch, case, batch, size, filters):
    given, options, exact = case("cuda", batch, size, filters)
    choices, failures = [], []

    def list_them(problem, device):
        choices.extend(candidates.tilings(problem, device))
        return choices[0]

    monkeypatch.setattr(cost, "choose", list_them)
    monkeypatch.setattr(dispatch._cache, "runners", {})
    operator(*given, **options)
    for tiling in choices:
        monkeypatch.setattr(cost, "choose", lambda *_, tiling=tiling: tiling)
        dispatch._cache.runners.clear()
        try:
            assert_same(run(operator, *given, **options), exact)
        except AssertionError as error:
            failures.append(f"{tiling}: {error}")
    assert choices and not failures, f"{len(failures)} of {len(choices)} fail, such as {failures[:2]}"
