"""What is public stays as it is for good, so nothing may join or leave public_api.txt by accident."""

import inspect
from pathlib import Path

import pytest
import torch

import warploom as wl
from warploom.calibration.model import Calibrated, Report as CalibrationReport
from warploom.comm.call import Reduction
from warploom.cudagraphs.api import Graphed
from warploom.engine.logprobs import Logprob
from warploom.engine.request import Request, Result
from warploom.formats.api import SparseWeight
from warploom.patching.accuracy import Comparison
from warploom.patching.report import Report
from warploom.runtime.counters import Stats

RETURNED = {
    "calibrate(...)": Calibrated,
    "calibrate(...).report": CalibrationReport,
    "Communicator.all_reduce(...)": Reduction,
    "compare(...)": Comparison,
    "Engine.generate(...)[0]": Result,
    "Engine.generate(...)[0].logprobs[0]": Logprob,
    "Engine.submit(...)": Request,
    "graphed(...)": Graphed,
    "optimize(...)": Report,
    "sparsify(...)": SparseWeight,
    "stats()": Stats,
}


def parameters(function):
    """Names, kinds and defaults. Annotations are free to change, and so are the planner's fitted figures."""
    fitted = getattr(function, "__module__", "") == "warploom.planner.systems"
    bare = [
        each.replace(annotation=each.empty, default=... if fitted and each.default is not each.empty else each.default)
        for each in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(bare))


def members(name, kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("warploom")]
    for member in sorted({member for base in own for member in (*vars(base), *inspect.get_annotations(base))}):
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            yield f"{name}.{member}{parameters(value) if inspect.isroutine(value) else ''}"


def listing():
    for module in wl, wl.pipeline, wl.planner:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path}: {value.__base__.__name__}"
            else:
                yield path + parameters(value)
                yield from members(path, value) if inspect.isclass(value) else ()
    for name, kind in RETURNED.items():
        yield from members(f"warploom.{name}", kind)


def test_names_and_signatures():
    assert sorted(listing()) == sorted(Path(__file__).with_name("public_api.txt").read_text().splitlines())


@pytest.mark.parametrize(
    "make", [lambda: wl.graphed(abs), lambda: wl.voxel_map(torch.zeros(1, 4, dtype=torch.int32), 3)]
)
def test_handles_keep_their_state_private(make):
    assert all(name.startswith("_") for name in vars(make()))
