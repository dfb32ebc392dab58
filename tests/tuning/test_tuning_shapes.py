"""Every shape that `warploom tune` may try compiles cleanly, and is right on a GPU."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tuning_helpers import CARD, call_of, problem_of

from warploom.bench.harness import open_harness
from warploom.gemm import candidates, shapes
from warploom.gemm.tiles import Tiling
from warploom.gemm.tuning.entry import Choice
from warploom.ops.linear.plan import describe_problem, plan_tiling
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.target import describe


def test_a_plain_problem_may_take_every_shape():
    assert [v.shape for v in candidates.tunable_variants(problem_of("plain", 300, 512, 768))] == list(shapes.TUNABLE)


@pytest.mark.parametrize("shape", shapes.TUNABLE, ids=lambda shape: "-".join(str(int(field)) for field in shape))
def test_each_shape_compiles_without_spills(shape):
    problem = problem_of("plain", 7, 512, 768)
    (variant,) = (variant for variant in candidates.tunable_variants(problem) if variant.shape == shape)
    (launch,) = plan_tiling(problem, Tiling(variant)).launches
    compiled = compile_kernel(launch.kernel)
    assert "registers" in compiled.log and "warning" not in compiled.log and not compiled.defects


def test_a_small_m_kernel_is_offered_only_rows_that_it_holds():
    for m in (8, 9, 17, 64, 65):
        problem = problem_of("swiglu", m, 512, 768)
        offered = [t.variant for t in candidates.tilings_of(problem, candidates.tunable_variants(problem), CARD)]
        assert {v.shape.rows for v in offered if v.shape.small_m} == {rows for rows in (8, 16, 32, 64) if rows >= m}
        assert any(v.a.fused_norm for v in offered) == (m <= 32)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(7, 328, 1096), (61, 328, 1096), (2100, 4808, 328)])
def test_each_shape_is_right_on_a_ragged_problem_with_the_most_and_the_fewest_stages(sizes):
    call, target = call_of("plain", *sizes), describe(torch.cuda.current_device())
    problem = describe_problem(call)
    variants = {
        candidates.with_stages(v, most)
        for v in candidates.tunable_variants(problem)
        for most in (candidates.FEWEST_STAGES, 16)
    }
    tilings = candidates.tilings_of(problem, variants, target)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(fetch, {plan_tiling(problem, tiling).launches[0].kernel for tiling in tilings}))
    with open_harness(call) as harness:
        faults = {str(Choice.of(tiling)): fault for tiling in tilings if (fault := harness.capture(tiling))}
    assert tilings and not faults
