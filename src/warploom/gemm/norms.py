"""When the few-row kernel can take a norm in, which otherwise is a kernel of its own."""

import torch

from warploom.gemm.problem import VECTOR, Problem
from warploom.gemm.tiles import RESIDENT_BYTES, RESIDENT_ROWS, Shape
from warploom.runtime.arguments import TensorMap
from warploom.runtime.integers import round_up
from warploom.runtime.layout import VECTOR_BYTES

SCALED_ROWS = 32  # of the few-row kernel that applies an RMSNorm as x streams through it


def _can_fuse_norm(problem: Problem) -> bool:
    if not problem.norm or not problem.depth or problem.form.activations or problem.form.kind == "blocks":
        return False
    return all(layout.whole_vectors(VECTOR) for layout in (problem.x, *problem.norm.parameters))


def can_scale(problem: Problem) -> bool:
    """See gemm/scaler.cuh. Warps that also widen the weight would take longer than the norm's own kernel."""
    norm = problem.norm
    if not norm or norm.centre or problem.gather or problem.form.kind == "w8a16" or not _can_fuse_norm(problem):
        return False
    return TensorMap.can_address(problem.x) and all(t.dtype == torch.bfloat16 for t in (problem.x, *norm.parameters))


def fuses_norm(problem: Problem, shape: Shape) -> bool:
    if shape.rows <= RESIDENT_ROWS:
        return _can_fuse_norm(problem)
    return shape.few_rows and shape.rows == SCALED_ROWS and can_scale(problem)


def stays_resident(problem: Problem, shape: Shape) -> bool:
    """See gemm/normaliser.cuh. wgmma reads a whole tile's rows of the last vector."""
    padded = round_up(problem.depth, shape.step_depth)
    parameters = sum(layout.nbytes for layout in problem.norm.parameters) if problem.norm else 0
    x_bytes = (problem.x.rows | 1) * padded * problem.x.dtype.itemsize
    return x_bytes + max(parameters, shape.rows * VECTOR_BYTES) <= RESIDENT_BYTES
