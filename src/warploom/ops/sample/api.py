"""Sampling. It is private to the engine, which makes its arguments, so it checks none."""

from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fields import Mutable
from warploom.ops.op import op
from warploom.ops.sample.reference import choose
from warploom.runtime.arguments import Address, Record, view
from warploom.runtime.launch import Runner
from warploom.runtime.layout import VECTOR
from warploom.runtime.plan import Constants, Launch, Plan, assemble
from warploom.runtime.target import Target

THREADS, ROW_BLOCKS = 256, 8  # small enough that the clusters of 64 rows are on the GPU at once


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

    def plan(self, target: Target) -> Plan:
        logits, choices, seen, out = self.layouts().tensors()
        constants: Constants = {"Element": logits.dtype, "THREADS": THREADS, "ROW_BLOCKS": ROW_BLOCKS}
        arguments = Record(
            "Arguments",
            logits=view("LogitsView", logits, vector=VECTOR, general=True),
            choices=Address.of(choices),
            seen=Address.of(seen),
            out=Address.of(out),
            width=logits.shape[-1],
        )
        kernel, packed = assemble("sample_rows", "ops/sample/kernel.cuh", constants, arguments)
        return Plan((Launch(kernel, packed, clusters=logits.rows, threads=THREADS, cluster_blocks=ROW_BLOCKS),))

    def launch(self, runner: Runner, addresses: list[int]) -> None:
        runner.run(addresses, (), self.out)
