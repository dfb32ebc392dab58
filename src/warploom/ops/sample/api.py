"""Sampling. It is private to the engine, which makes its arguments, so it checks none."""

from typing import Any

from torch import Tensor

from warploom.ops import fallback
from warploom.ops.sample.plan import LOGITS, plan_sample
from warploom.ops.sample.reference import choose
from warploom.runtime.launch import Runner, RunnerCache, signature
from warploom.runtime.layout import Layout
from warploom.runtime.plan import dry_runs

_remembered = RunnerCache()


def sample(logits: Tensor, choices: Tensor, seen: Tensor, out: Tensor) -> None:
    """Choose a token for each row of logits [rows, vocabulary].

    choices: dense int32 [rows, WORDS] at a multiple of 8 bytes; see choice.py.
    seen: dense uint8 bitmaps of tokens, lowest bit first. A row with a penalty has its own, and adds its token to it.
    out: dense int32 [rows, 2]: the token, and whether the row failed. It does if it has no softmax, since a logit is
        NaN or the largest is infinite. Its token is then 0, so that a step which is already launched can look it up.
    """
    key: list[Any] = []
    addresses = signature((logits, choices, seen), key)
    runner = _remembered.runners.get(tuple(key))
    if runner is None:
        if not fallback.has_kernel("sample", logits, plain=bool(addresses)):
            if dry_runs and logits.dtype in fallback.KERNEL_DTYPES:
                dry_runs[-1].kernels.update(plan_sample(Layout.of(logits, LOGITS)).kernels)
            if not logits.is_meta:
                out.copy_(choose(logits, choices, seen))
            return
        plan = plan_sample(Layout.of(logits, LOGITS))
        runner = _remembered.add(tuple(key), Runner(plan, logits.device, tuple(out.shape), out.dtype))
    assert addresses
    runner(addresses, (), out)
