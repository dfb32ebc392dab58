"""Sampling. It is private to the engine, which makes its arguments, so it checks none."""

from typing import Any

from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fields import Mutable
from warploom.ops.op import op
from warploom.ops.sample.plan import plan_sample
from warploom.ops.sample.reference import choose
from warploom.runtime.launch import Runner
from warploom.runtime.plan import Plan
from warploom.runtime.target import Target


def sample(logits: Tensor, choices: Tensor, seen: Tensor, out: Tensor) -> None:
    """Choose a token for each row of logits [rows, vocabulary].

    choices: dense int32 [rows, WORDS] at a multiple of 8 bytes; see choice.py.
    seen: dense uint8 bitmaps of tokens, lowest bit first. A row with a penalty has its own, and adds its token to it.
    out: dense int32 [rows, 2]: the token, and whether the row failed. It does if it has no softmax, since a logit is
        NaN or the largest is infinite. Its token is then 0, so that a step which is already launched can look it up.
    """
    dispatch(SampleCall(logits, choices, seen, out))


@op("sample", results=0)
class SampleCall(Call):
    logits: Tensor
    choices: Tensor
    seen: Mutable[Tensor]
    out: Mutable[Tensor]

    def reference(self) -> None:
        self.out.copy_(choose(self.logits, self.choices, self.seen))

    def plan(self, layouts: Any, target: Target) -> Plan:
        return plan_sample(*layouts.tensors())

    def launch(self, runner: Runner, addresses: list[int]) -> None:
        runner(addresses, (), self.out)
