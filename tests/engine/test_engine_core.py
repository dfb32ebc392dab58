"""The core by itself: messages in and out, with no thread and no tokenizer."""

import ast
import pickle
import random
import threading
from array import array
from collections import Counter, defaultdict, deque
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from engine_blocks import MODELS, cache_for, slots
from engine_helpers import VOCABULARY, loaded, prompts_of, stock_tokens, tiny
from torch.utils._python_dispatch import TorchDispatchMode

from warploom.engine.core import EngineCore
from warploom.engine.guard import WeightGuard
from warploom.engine.messages import Abort, Add, Signal
from warploom.engine.queues import Queue
from warploom.engine.runner import DECODE, MIXED, Runner, Sizes
from warploom.models.decoder import Decoder


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def following(weights, tokens):
    return hash((weights, *tokens)) % 4  # few values, so that answers share pages too


class LateDevice:
    """In place of a runner. A step reads the weights only once it is waited for, and a slot remembers which."""

    def __init__(self, sizes, model="full"):
        self.sizes, self.model, self.cache = sizes, model, cache_for(model, sizes.blocks)
        self.weights, self.slots, self.queued, self.results = 0, {}, deque(), [[]]

    def launch(self, step):
        self.queued.append([(*slots(self.model, *c[:3]), c.sequence.tokens[: c.end], c.source) for c in step.chunks])
        return len(self.results) + len(self.queued) - 1

    def _run(self, reads, writes, tokens, source):
        tokens = [*tokens] if source is None else [*tokens, self.results[-1][source][0]]
        sound = all(self.slots[block, place] == (self.weights, tokens[:length]) for block, place, length in reads)
        self.slots |= {(block, place): sound and (self.weights, tokens[:length]) for block, place, length in writes}
        return following(self.weights, tokens) if sound else VOCABULARY, False

    def collect(self, slot):
        while len(self.results) <= slot:
            self.results.append([self._run(*chunk) for chunk in self.queued.popleft()])
        return self.results[slot]

    def checksums(self):
        self.collect(len(self.results) + len(self.queued) - 1)
        return [self.weights]


def guarded_core(sizes, nbytes, model):
    core = EngineCore(LateDevice(sizes, model))
    core.guard = WeightGuard(core.scheduler, core.runner.checksums, nbytes, sharded=False)
    return core


def simulate(seed):
    """A caller submits, cancels, pauses and writes the weights at random, also while the core is waiting."""
    rng, seen, model = random.Random(seed), Counter(), [*MODELS][seed % len(MODELS)]
    step_tokens, nbytes = rng.choice([8, 40]), rng.choice([0, 1 << 30])
    blocks = cache_for(model, 1).layout.blocks(96, step_tokens) + rng.randint(0, 3)
    sizes = Sizes(blocks, 96, rng.randint(1, 4), step_tokens)
    core, twin = guarded_core(sizes, nbytes, model), guarded_core(sizes, nbytes, model)
    stems = [[rng.randrange(4) for _ in range(60)] for _ in range(2)]
    adds, tokens, wanted, inbox = {}, {}, set(), []
    paused, cancelling = False, rng.choice([0.003, 0.1, 0.3])

    def act():
        if wanted and rng.random() < cancelling:
            inbox.append(Abort(ids := rng.sample(sorted(wanted), rng.randint(1, len(wanted)))))
            wanted.difference_update(ids)
        if (not wanted or (paused and not core.in_flight)) and rng.random() < 0.5:
            core.runner.weights = twin.runner.weights = rng.randrange(2)
        if len(adds) < 30 and rng.random() < 0.15:
            id, prompt = (len(adds), 0), rng.choice(stems)[: rng.randint(1, 60)]
            adds[id] = Add(id, array("i", prompt), rng.randint(1, 36), stop_tokens=frozenset({rng.choice([0, 8, 9])}))
            inbox.extend([adds[id]] if wanted else [Signal.CHECK_WEIGHTS, adds[id]])
            tokens[id] = prompt
            wanted.add(id)

    while len(adds) < 30 or core.busy or inbox:
        act()
        core.wait(), twin.wait()
        act()
        paused = rng.random() < (0.8 if paused else 0.03)
        given, inbox = inbox + [Signal.PAUSE] * paused, []
        was_wanted, weights = wanted.copy(), core.runner.weights
        act()
        outputs = core.step(given)
        assert pickled(twin.step(pickled(given))) == outputs
        for id, token in zip(outputs.ids, outputs.tokens, strict=True):
            assert id in was_wanted and token == following(weights, tokens[id])
            tokens[id].append(token)
        for id, reason, error, reused_tokens, preemptions, _ in outputs.finished:
            add, new = adds[id], tokens[id][len(adds[id].prompt) :]
            ends = [token in add.stop_tokens for token in new]
            right = "stop" if any(ends) else "length" if len(new) == add.max_new_tokens else "cancelled"
            assert (reason, error, id in was_wanted) == (right, None, right != "cancelled") and not any(ends[:-1])
            wanted.discard(id)
            del tokens[id]
            seen.update({reason: 1, "reused": bool(reused_tokens), "preempted": preemptions})
    assert not tokens and not core.cache.usage()
    return seen


def test_pickled_messages_give_the_same_outputs_and_no_token_comes_from_other_weights():
    seen = sum(map(simulate, range(200)), Counter())
    assert min(seen[what] for what in ("stop", "length", "cancelled", "reused", "preempted")) > 10


def test_a_model_runs_on_the_calling_thread():
    model, prompts, threads = tiny(), prompts_of(20, 3, 40), threading.enumerate()
    core, tokens = EngineCore(Runner(Decoder(loaded(model), 80), Sizes(5, 80, 2, 16), Queue())), defaultdict(list)
    inbox = [Add((0, at), array("i", prompt), 9) for at, prompt in enumerate(prompts)]
    while inbox or core.busy:
        outputs, inbox = core.step(inbox), []
        for (_, at), token in zip(outputs.ids, outputs.tokens, strict=True):
            tokens[at].append(token)
    assert tokens == {at: stock_tokens(model, prompt, 9) for at, prompt in enumerate(prompts)}
    assert set(threading.enumerate()) <= set(threads)


@pytest.mark.parametrize("new, launched", [(1, [1]), (5, [2, 4, 5, 5, 5])])
def test_a_first_token_waits_for_no_launch_and_later_ones_find_the_next_step_launched(new, launched):
    core, inbox, seen = EngineCore(device := LateDevice(Sizes(2, 32, 1, 32))), [Add((0, 0), array("i", [1]), new)], []
    while inbox or core.busy:
        outputs, inbox = core.step(inbox), []
        seen += [len(device.results) + len(device.queued) - 1 for _ in outputs.tokens]
    assert seen == launched


def test_an_ordinary_kernel_begins_every_forward_pass_whatever_the_model_does():
    class Logging(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            if not operator.is_view:
                log.append(operator)
            return operator(*arguments, **options or {})

    runner = Runner(decoder := Decoder(loaded(tiny()), 32), Sizes(2, 32, 2, 32), Queue())
    runner.decoder = lambda batch, hidden: log.append("forward")
    runner.decoder.logits, runner.decoder.vocabulary = decoder.logits, decoder.vocabulary
    for (kind, _), program in runner.programs().items():
        with Logging():
            log = []
            program()
        assert kind not in (DECODE, MIXED) or log[:2] == [torch.ops.aten.index_select.default, "forward"]


def test_the_core_imports_no_text_thread_or_clock():
    imported, unread = set(), ["warploom.engine.core"]
    while unread:
        for node in ast.walk(ast.parse(Path(find_spec(unread.pop()).origin).read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = {node.module} if isinstance(node, ast.ImportFrom) else {alias.name for alias in node.names}
                unread += [name for name in names - imported if name.startswith("warploom.engine.")]
                imported |= names
    assert "warploom.engine.sequence" in imported
    assert imported.isdisjoint({"threading", "queue", "time", "transformers", "opentelemetry", "warploom.engine.text"})
