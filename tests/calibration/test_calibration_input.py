"""The forms of `batches`, and what wl.calibrate refuses."""

import itertools

import pytest
import torch
from calibration_models import Custom, images, ready
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import warploom as wl

X = images(channels=16, height=4)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(16, 16, 1)

    def forward(self, x, verbose=False):
        return self.conv(x)


def reused_memory():
    buffer = torch.empty_like(X[:4])
    return (buffer.copy_(part) for part in X.split(4))


FORMS = {
    "one tensor": lambda: X,
    "a generator that reuses its memory": reused_memory,
    "a loader with labels": lambda: DataLoader(TensorDataset(X, torch.arange(8)), batch_size=4),
    "tuples and dicts": lambda: [(X[:4], False), X[:0], {"x": X[4:].double(), "labels": X[4:, 0]}],
}


@pytest.fixture(scope="module")
def plain():
    return wl.calibrate(ready(Classifier), X.split(4))


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_batches_agree(plain, form):
    assert torch.equal(wl.calibrate(ready(Classifier), FORMS[form]())(X), plain(X))


def test_under_inference_mode_and_autocast(plain):
    with torch.inference_mode(), torch.autocast("cpu"):
        calibrated = wl.calibrate(ready(Classifier), X.clone().split(4))
    assert torch.equal(calibrated(X), plain(X))


def test_an_endless_loader_is_read_to_512_images():
    batches = itertools.repeat(images(200, 16, 2))
    assert wl.calibrate(ready(Classifier), batches).report.as_dict()["images"] == 512


@pytest.mark.parametrize(
    ("batches", "kind", "message"),
    [
        ([], ValueError, "holds no images"),
        ([X[:0]], ValueError, "holds no images"),
        (None, TypeError, "batches must be an iterable"),
        ("photos/", TypeError, "batches must be an iterable"),
        ([X.numpy()], TypeError, "batch 0 is a ndarray"),
        ([{"x": X.numpy()}], TypeError, "batch 0: x is a ndarray"),
        ([X, X.log()], ValueError, "batch 1: x holds NaN or infinity"),
        ([X, X[:, :3]], ValueError, r"batch 1: x has shape \[8, 3, 4, 4\]"),
        ([X, (X, True)], TypeError, "batch 1: the model was calibrated with x, but is given x, verbose"),
        ([X[:, :3]], ValueError, "cannot trace Classifier on batch 0.*channels"),
    ],
)
def test_bad_batches(batches, kind, message):
    with pytest.raises(kind, match=message):
        wl.calibrate(ready(Classifier), batches)


def spoiled():
    model = ready(Classifier)
    model.conv.weight[3] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: torch.relu, TypeError, "must be a torch.nn.Module"),
        (Classifier, ValueError, r"training mode; call model.eval\(\)"),
        (lambda: nn.Sequential(nn.Linear(4, 4)).eval(), ValueError, "has no 2-D convolution"),
        (lambda: ready(Custom, lambda m, x: x + 1), ValueError, "runs no 2-D convolution"),
        (lambda: nn.Conv2d(16, 16, 1, groups=2).eval(), ValueError, "runs no 2-D convolution.*grouped"),
        (lambda: ready(Classifier).to("meta"), ValueError, "without values"),
        (lambda: ready(Custom, lambda m, x: m.a(x) if x.sum() > 0 else x), ValueError, "cannot trace Custom"),
        (lambda: ready(Custom, lambda m, x: m.a(x).argmax(1)), ValueError, "no floating-point output"),
        (lambda: ready(Custom, lambda m, x: m.a(x).as_strided((4,), (1,))), ValueError, "calls as_strided"),
        (lambda: ready(Custom, lambda m, x: m.a(x) // 2), ValueError, "by their gradients.*floor_divide"),
        (spoiled, ValueError, "conv gives NaN or infinity"),
    ],
)
def test_bad_models(make, kind, message):
    with pytest.raises(kind, match=message):
        wl.calibrate(make(), [X])


def test_a_calibrated_model_is_refused(plain):
    with pytest.raises(ValueError, match="already calibrated"):
        wl.calibrate(plain, [X])
