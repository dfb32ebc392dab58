"""Sampling. It is private to the engine, which makes its arguments, so it checks none."""

from typing import Any

from torch import Tensor

from warploom.ops import routing
from warploom.ops.sample.plan import LOGITS, plan_sample
from warploom.ops.sample.reference import choose
from warploom.runtime.launch import Remembered, Runner, signature
from warploom.runtime.layout import Layout
from warploom.runtime.plan import rehearsals

_remembered = Remembered()


def sample(logits: Tensor, choices: Tensor, out: Tensor) -> None:
    """Write a token for each row of logits [rows, vocabulary]. A NaN counts as the lowest logit there is.

    choices: dense int32 [rows, WORDS] at a multiple of 8 bytes; see choice.py.
    out: dense int32 [rows].
    """
    key: list[Any] = []
    addresses = signature((logits, choices), key)
    runner = _remembered.runners.get(tuple(key))
    if runner is None:
        if not routing.has_kernel("sample", logits, plain=bool(addresses)):
            if rehearsals and logits.dtype in routing.KERNEL_DTYPES:
                rehearsals[-1].kernels.update(plan_sample(Layout.of(logits, LOGITS)).kernels)
            if not logits.is_meta:
                out.copy_(choose(logits, choices))
            return
        plan = plan_sample(Layout.of(logits, LOGITS))
        runner = _remembered.add(tuple(key), Runner(plan, logits.device, tuple(out.shape), out.dtype))
    assert addresses
    runner(addresses, (), out)
