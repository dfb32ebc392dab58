"""The engine's core. It knows token ids and messages, and nothing of text, threads, clocks or callers.

The same inboxes always give the same outputs, which is how the ranks of a sharded engine stay in step. The one
exception is the step at which a grammar has compiled, on which the ranks agree.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from warploom.engine.guard import WeightGuard
from warploom.engine.matching import Matchers
from warploom.engine.messages import Abort, Add, Finished, FinishReason, Message, Outputs, RequestId, Signal
from warploom.engine.pool import Key
from warploom.engine.runner import Runner
from warploom.engine.scheduler import Scheduler, Step
from warploom.engine.sequence import Sequence


@dataclass
class _Launched:
    step: Step
    slot: int
    published: list[Key]
    sampled: list[list[int]] | None = None  # once the device has finished


class EngineCore:
    """Call `wait`, then gather an inbox, then call `step`, for as long as it is `busy`.

    Two steps are in flight, so the device runs the newer while the host reads the older and plans the next.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner, self.cache = runner, runner.cache
        self.scheduler = Scheduler(runner.cache, runner.sizes.max_batch, runner.sizes.max_step_tokens)
        self.guard: WeightGuard | None = None  # only for weights that a caller may write
        self.matchers = Matchers()
        self.sequences: dict[RequestId, Sequence] = {}
        self.older: _Launched | None = None
        self.newer: _Launched | None = None

    @property
    def in_flight(self) -> bool:
        return bool(self.older or self.newer)

    @property
    def busy(self) -> bool:
        return bool(self.sequences) or self.in_flight

    def wait(self) -> list[list[int]]:
        """Until the device has sampled the tokens that the next `step` gives. An inbox read after this is fresh."""
        if self.older and self.older.sampled is None:
            self.older.sampled = self.runner.collect(self.older.slot)
        return (self.older and self.older.sampled) or []

    def step(self, inbox: Iterable[Message]) -> Outputs:
        """Obey the inbox, take the older step's tokens, and usually launch another. If it raises, call `reset`."""
        outputs, guard, paused = Outputs(), self.guard, False
        for message in inbox:
            if isinstance(message, Add):
                self.sequences[message.id] = sequence = Sequence(message)
                if message.grammar:
                    self.matchers.add(sequence, message.grammar)
                else:
                    self.scheduler.add(sequence)
            elif isinstance(message, Abort):
                self._abort(message, outputs)
            else:
                paused |= message is Signal.PAUSE
                if guard:
                    guard.note_gap()
        if self.matchers.compiling:
            self._schedule_compiled(outputs)
        if guard and guard.unconfirmed and (error := guard.confirm()):
            self._abort(Abort(list(self.sequences), error), outputs)
        if guard and guard.gap and not paused and not self.in_flight:
            guard.end_gap()
        if guard and self.sequences and guard.check_is_due():
            guard.check(self.sequences.values())
            return outputs
        if older := self.older:
            self._accept(older, outputs)
            if older.step.ends_prefill:  # a first token does not wait for a launch, which on the CPU is a whole step
                self.older = None
                return outputs
        self.older, self.newer = self.newer, None
        if not paused and not (guard and (guard.gap or guard.check_is_due())):
            self._launch(outputs)
        return outputs

    def reset(self) -> list[Finished]:
        """Cancel every request, and start again with an empty cache. The device may still be running."""
        self.scheduler.clear()
        self.matchers.clear()
        sequences, self.sequences, self.older, self.newer = self.sequences, {}, None, None
        if self.guard:
            self.guard.note_gap()
        return [sequence.finish("cancelled") for sequence in sequences.values()]

    def _schedule_compiled(self, outputs: Outputs) -> None:
        idle = not self.in_flight and len(self.matchers.compiling) == len(self.sequences)
        for sequence, error in self.matchers.compiled(idle).items():
            if error:
                self._fail_grammar(sequence, outputs, error)
            else:
                self.scheduler.add(sequence)

    def _launch(self, outputs: Outputs) -> None:
        step = self.scheduler.plan()
        outputs.preemptions = step.preempted
        if step.chunks:
            self.newer = _Launched(step, self.runner.launch(step), self.scheduler.advance(step))

    def _accept(self, launched: _Launched, outputs: Outputs) -> None:
        step, sampled, constrained = launched.step, self.wait(), []
        if self.guard:
            self.guard.answered |= bool(step.sampled)
            if all(chunk.sequence.finished for chunk in step.chunks):
                self.cache.pool.withdraw(launched.published)
        for (sequence, _, end, _), (token, failed) in zip(step.chunks[: step.sampled], sampled, strict=False):
            if sequence.finished or end != len(sequence.tokens):
                continue  # it stopped, was aborted or was rejected after this step had been launched
            if failed:
                if not self.scheduler.reject(sequence):
                    self._finish(sequence, outputs, "error", self._not_finite(sequence))
                continue
            if sequence.borrowed or sequence.suspected:
                self.cache.confirm(sequence)
            sequence.tokens.append(token)
            if sequence.scores:
                outputs.scores += [(sequence.id, scores) for scores in sequence.scores]
            outputs.ids.append(sequence.id)
            outputs.tokens.append(token)
            if token in sequence.stop_tokens or (sequence.fill_mask and self.matchers.ends_with(sequence, token)):
                self._finish(sequence, outputs, "stop")
            elif end + 1 == sequence.final_length:
                self._finish(sequence, outputs, "length")
            elif sequence.fill_mask:
                constrained.append(sequence)
        if constrained:  # meanwhile the device runs the newer step's layers, and only its sampler waits for the masks
            for sequence, error in self.matchers.compute_masks(constrained).items():
                self._fail_grammar(sequence, outputs, error)

    def _fail_grammar(self, sequence: Sequence, outputs: Outputs, cause: str) -> None:
        error = f"the grammar of {sequence.name} failed after {len(sequence.tokens)} tokens: {cause}"
        self._finish(sequence, outputs, "error", error)

    def _not_finite(self, sequence: Sequence) -> str:
        cause = "a weight is not finite, or an activation has overflowed"
        if self.runner.hidden.dtype == torch.float16:
            cause += " float16; bfloat16 has a wider range"
        if sequence.fill_mask and sequence.sampling.logit_bias:
            cause += "; or logit_bias and suppress_tokens forbid every token that the grammar allows"
        return f"the logits of {sequence.name} are not finite after {len(sequence.tokens)} tokens: {cause}"

    def _abort(self, abort: Abort, outputs: Outputs) -> None:
        for sequence in filter(None, map(self.sequences.get, abort.ids)):
            self._finish(sequence, outputs, "error" if abort.error else "cancelled", abort.error)

    def _finish(self, sequence: Sequence, outputs: Outputs, reason: FinishReason, error: str | None = None) -> None:
        self.scheduler.remove(sequence)
        self.matchers.remove(sequence)
        del self.sequences[sequence.id]
        outputs.finished.append(sequence.finish(reason, error))
