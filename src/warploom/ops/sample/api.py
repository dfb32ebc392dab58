"""Sampling. It is private to the engine, which makes its arguments, so it checks none."""

from torch import Tensor

from warploom.ops.call import Call
from warploom.ops.dispatch import dispatch
from warploom.ops.fields import Mutable
from warploom.ops.op import op
from warploom.ops.sample.choice import MOST_TOP
from warploom.ops.sample.reference import choose, choose_adjusted, write_scores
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


def sample_adjusted(logits: Tensor, choices: Tensor, seen: Tensor, out: Tensor, offsets: Tensor, masks: Tensor) -> None:
    """As `sample`, for the rows whose adjustment is active. The others' outcomes stay as they are.

    choices: dense int32 [rows, ADJUSTED_WORDS].
    offsets: dense fp32 [any, vocabulary rounded up to whole vectors], which are added to logits. No two rows share one.
    masks: dense int32 [any, words], of the allowed tokens. A row with none allowed fails.
    """
    dispatch(AdjustedCall(logits, choices, seen, out, offsets, masks))


def score(logits: Tensor, tokens: Tensor, counts: Tensor, out: Tensor) -> None:
    """For each row of logits, the logprob of its token, and those of the likeliest, with the lowest first in a tie.

    tokens, counts: int32 [rows]. A row writes as many logprobs as its count, its token's being the first.
    out: dense int32 [rows, SCORE_WORDS]; see choice.py. In a row with no softmax, the first is NaN and the rest are
        undefined. Where the finite logits run out, the rest are token 0 with -inf.
    """
    dispatch(ScoreCall(logits, tokens, counts, out))


class _RowCall(Call):
    """A cluster for each row of the logits, which are the first tensor."""

    operator = "sample"

    def _plan(self, name: str, *strided: str) -> Plan:
        """strided: the tensors whose first stride the kernel needs."""
        layouts = dict(zip(self.names(), self.layouts().tensors(), strict=True))
        logits = layouts.pop("logits")
        addresses = {key: Address.of(layout) for key, layout in layouts.items()}
        strides = {f"{key}_stride": layouts[key].strides[0] for key in strided}
        constants: Constants = {
            "Element": logits.dtype,
            "THREADS": THREADS,
            "ROW_BLOCKS": ROW_BLOCKS,
            "MOST_TOP": MOST_TOP,
        }
        rows = view("LogitsView", logits, vector=VECTOR, general=True)
        arguments = Record("Arguments", logits=rows, **addresses, **strides, width=logits.shape[-1])
        kernel, packed = assemble(f"{name}_rows", f"ops/sample/{name}.cuh", constants, arguments)
        return Plan((Launch(kernel, packed, clusters=logits.rows, threads=THREADS, cluster_blocks=ROW_BLOCKS),))

    def launch(self, runner: Runner, addresses: list[int]) -> None:
        runner.run(addresses, (), self.tensors()[0])  # in place of a result, which no kernel here has


@op("sample", results=0)
class SampleCall(_RowCall):
    logits: Tensor
    choices: Tensor
    seen: Mutable[Tensor]
    out: Mutable[Tensor]

    def reference(self) -> None:
        self.out.copy_(choose(self.logits, self.choices, self.seen))

    def plan(self, target: Target) -> Plan:
        return self._plan("sample")


@op("sample_adjusted", results=0)
class AdjustedCall(SampleCall):
    offsets: Mutable[Tensor]
    masks: Tensor

    def reference(self) -> None:
        choose_adjusted(*self.tensors())

    def plan(self, target: Target) -> Plan:
        return self._plan("adjust", "choices", "offsets", "masks")


@op("score", results=0)
class ScoreCall(_RowCall):
    logits: Tensor
    tokens: Tensor
    counts: Tensor
    out: Mutable[Tensor]

    def reference(self) -> None:
        write_scores(*self.tensors())

    def plan(self, target: Target) -> Plan:
        return self._plan("score", "tokens", "counts")
