"""Every tile shape with every cluster and split that the planner may choose for each form, forced in turn."""

import pytest
from weights_oracle import FORMS, plain, swiglu

from warploom.gemm import candidates, cost
from warploom.ops import dispatch
from warploom.ops.linear import api

pytestmark = pytest.mark.gpu
SHAPES = (3, 200, 2056), (16, 136, 1032), (7, 36008, 904), (29, 328, 2056), (300, 520, 2056), (2100, 4808, 328)
# A weight in activation order has the same GEMMs. Groups of 32 fill a stage differently.
CASES = [(form, case) for form in FORMS if form != "int4_ordered" for case in (plain, swiglu)]
CASES += [("fp8_fast", plain), ("int4_32", plain), ("mxfp4", swiglu)]
SHARES = 3  # of the kernels, so that several processes can compile them


class NoneLeft(Exception):
    pass


@pytest.fixture(autouse=True)
def no_plan_outlives_a_test():
    yield
    dispatch._cache.runners.clear()


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize(("form", "case"), CASES)
def test_every_tiling(monkeypatch, form, case, share):
    choose, plan, forced, failures, tried = cost.choose, api.plan_linear, [], [], 0

    def next_tiling(problem, device):
        """A call may be two products, of which one runs out of tilings first."""
        mine = candidates.variants(problem)[share::SHARES]
        left = [tiling for tiling in candidates.tilings(problem, device) if tiling.variant in mine][turn:]
        forced.extend(left[:1])
        return left[0] if left else choose(problem, device)

    def next_plan(call, device):
        made = plan(call, device)
        if not forced:
            raise NoneLeft
        return made

    for shape in SHAPES:
        job = case(form, *shape, "cuda")
        with monkeypatch.context() as patch, pytest.raises(NoneLeft):
            patch.setattr(cost, "choose", next_tiling)
            patch.setattr(api.LinearCall, "plan", next_plan)
            for turn in range(1000):  # noqa: B007
                forced.clear()
                dispatch._cache.runners.clear()
                try:
                    job.check()
                except AssertionError as error:
                    failures.append(f"{shape} {forced}: {str(error).splitlines()[:1]}")
                tried += 1
    assert tried
    assert not failures, f"{len(failures)} of {tried} tilings:\n" + "\n".join(failures[:6])
