"""Pages in host memory: the core against queues that run in any order that their events allow, and whole engines."""

import random
import weakref
from array import array
from collections import Counter, deque
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from engine_blocks import FULL, cache_for, slots
from engine_families import model_of
from engine_helpers import (
    OVERFLOW,
    engine_for,
    ids,
    loaded,
    overflowing,
    page_bytes,
    prompts_of,
    stock_tokens,
    tiny,
    watch_requests,
)

from warploom.engine import copier, guard, startup
from warploom.engine.copier import Copier
from warploom.engine.core import EngineCore
from warploom.engine.layout import PAGE_TOKENS, Arena, Layout
from warploom.engine.messages import Abort, Add, Signal
from warploom.engine.offload import OffloadingPool
from warploom.engine.queues import CudaQueue, Queue
from warploom.engine.runner import Sizes
from warploom.models.loader import open_source
from warploom.models.state import KvSpec
from warploom.runtime.target import H100

BAD, SPOILED, CONTEXT = 9, -1, 96


class Stream(Queue):
    """Does nothing until it is pushed, or something that follows one of its events is."""

    def __init__(self):
        self.work, self.done, self.others = deque(), 0, []

    def beside(self):
        self.others.append(Stream())
        return self.others[-1]

    def run(self, program):
        self.work.append(program)

    def record(self):
        return self, self.done + len(self.work)

    def follow(self, event):
        self.run(lambda: event[0].reach(event[1]))

    def has_passed(self, event):
        return event[0].done >= event[1]

    def reach(self, count):
        while self.done < count and self.work:
            self.work.popleft()()
            self.done += 1


def marks_of(weights, tokens):
    return list(accumulate(tokens, lambda mark, token: hash((mark, token)) % (2**61 - 1), initial=weights))


def following(weights, tokens):
    return marks_of(weights, tokens)[-1] % 4


class Device:
    """In place of a runner, with a real arena. A token's keys and values name the weights and all tokens up to it."""

    def __init__(self, sizes):
        self.sizes, self.cache, self.queue = sizes, cache_for("full", sizes.blocks), Stream()
        arena = Arena(self.cache.layout, [FULL], sizes.blocks, torch.device("cpu"), joined=True)
        self.pages = [pages.view(torch.int64).numpy()[:, :, 0, 0] for pages in arena.layers[0]]
        self.copier, self.hidden = Copier(self.queue, arena.rows, sizes.host_blocks), torch.zeros(0)
        self.cache.pool = OffloadingPool(sizes.blocks, self.copier, self.cache.layout.pages(sizes.max_step_tokens))
        self.weights, self.results, self.ends = 0, [], []

    def launch(self, step):
        chunks = [(*slots("full", *c[:3]), c.sequence.tokens[: c.end], c.source) for c in step.chunks]
        self.queue.run(lambda: self.results.append([self._run(*chunk) for chunk in chunks]))
        self.ends.append(self.queue.record()[1])
        return len(self.ends) - 1

    def _run(self, reads, writes, tokens, source):
        tokens = [*tokens] if source is None else [*tokens, self.results[-1][source][0]]
        read = [(pages[block, place], length) for block, place, length in reads for pages in self.pages]
        failed = BAD in tokens[len(reads) :] or any(value == SPOILED for value, _ in read)
        marks = marks_of(self.weights, tokens)
        sound = all(value == marks[length] for value, length in read)
        for block, place, length in writes:
            for pages in self.pages:
                pages[block, place] = SPOILED if failed else marks[length] * sound
        return marks[-1] % 4 if sound else 4, failed

    def collect(self, slot):
        self.queue.reach(self.ends[slot])
        return self.results[slot]

    def checksums(self):
        self.queue.reach(self.queue.record()[1])
        return [self.weights]


def check_pool(pool, held):
    assert pool.holders == [held[block] for block in range(len(pool.holders))]
    assert sorted([*pool.blank, *pool.passed, *pool.kept]) == [block for block, n in enumerate(pool.holders) if not n]
    assert pool.by_key == {key: block for block, key in pool.keys.items()}


def simulate(seed):
    """A caller submits, cancels, pauses and writes the weights, while each queue runs early, late or at random."""
    rng, seen = random.Random(seed), Counter()
    sizes = Sizes(rng.randint(6, 10), CONTEXT, rng.randint(2, 4), rng.choice([20, 40, 96]))
    core = EngineCore(device := Device(sizes._replace(host_blocks=rng.choice([1, 5, 10, 40, 40, 40]))))
    core.guard = guard.WeightGuard(core.scheduler, device.checksums, rng.choice([0, 1 << 30, 1 << 30]), sharded=False)
    paces = {queue: rng.choice([0, 0.2, 1]) for queue in (device.queue, *device.queue.others)}
    stems = [[rng.randrange(4) for _ in range(80)] for _ in range(4)]
    tokens, wanted, paused, cancelling = {}, set(), False, rng.choice([0, 0.05, 0.3])
    arriving, writing, longest = rng.choice([0.1, 0.5]), rng.choice([0, 0.05, 0.3]), rng.choice([2, 30])
    while len(tokens) < 25 or core.busy:
        for queue in rng.sample(list(paces), len(paces)):
            if rng.random() < paces[queue]:
                queue.reach(queue.done + rng.randint(1, 8))
        core.wait()
        inbox = []
        if wanted and rng.random() < cancelling:
            inbox.append(Abort([id := rng.choice(sorted(wanted))]))
            wanted.remove(id)
        if (not wanted or (paused and not core.in_flight)) and rng.random() < writing:
            device.weights = rng.randrange(2)
        if len(tokens) < 25 and rng.random() < arriving:
            id, prompt = (len(tokens), 0), rng.choice(stems)[: rng.randint(10, 64)] + [BAD] * (rng.random() < 0.1)
            inbox += [Signal.CHECK_WEIGHTS] * (not wanted) + [Add(id, array("i", prompt), rng.randint(1, longest))]
            tokens[id] = prompt
            wanted.add(id)
        paused = rng.random() < (0.7 if paused else 0.04)
        outputs = core.step(inbox + [Signal.PAUSE] * paused)
        for id, token in zip(outputs.ids, outputs.tokens, strict=True):
            assert token == following(device.weights, tokens[id]) and BAD not in tokens[id]
            tokens[id].append(token)
        for finished in outputs.finished:
            assert finished.reason == ("length", "error")[BAD in tokens[finished.id]] or finished.id not in wanted
            wanted.discard(finished.id)
            seen.update({finished.reason: 1, "preempted": finished.preemptions})
        running = core.scheduler.running
        check_pool(core.cache.pool, Counter(block for sequence in running for block in sequence.block_table))
        check_pool(core.cache.pool.host, Counter())
        seen["sat out"] += any(sequence.load for sequence in running)
    assert not wanted and not core.cache.usage()
    return seen + Counter(loads=device.copier.loads.ended + len(device.copier.loads.events))


def test_no_page_is_lost_stale_read_before_its_copy_or_overwritten_during_it(monkeypatch):
    monkeypatch.setattr(copier, "_PIECE_BYTES", 2 * cache_for("full", 1).layout.block_bytes)
    seen = sum(map(simulate, range(80)), Counter())
    assert min(seen[what] for what in ("length", "error", "cancelled", "preempted", "sat out", "loads")) > 20, seen


class Script:
    """A core whose copies run only when a step needs them."""

    def __init__(self, blocks):
        self.core = EngineCore(Device(Sizes(blocks, CONTEXT, 4, CONTEXT, host_blocks=40)))
        self.stores, self.loads = self.core.runner.queue.others
        self.tokens, self.finished = [], {}

    def add(self, prompt, new):
        self.tokens.append(prompt[:])
        self.step(Add((len(self.tokens) - 1, 0), array("i", prompt), new))

    def step(self, *inbox):
        outputs = self.core.step(inbox)
        for (at, _), token in zip(outputs.ids, outputs.tokens, strict=True):
            assert token == following(0, self.tokens[at])
            self.tokens[at].append(token)
        self.finished |= {finished.id[0]: finished for finished in outputs.finished}

    def run(self, *prompts):
        for prompt in prompts:
            self.add(prompt, 1)
            self.finish()

    def finish(self):
        while self.core.busy:
            self.step()


def test_older_requests_run_on_while_a_prefix_loads_and_one_that_begins_alike_waits_to_share():
    script = Script(12)
    script.run([0] * 49, [1] * 81, [2] * 81, [3] * 81)
    script.add([1], 40)
    script.add([0] * 81, 1), script.add([0] * 81, 1)
    for _ in range(10):
        script.step()
    assert len(script.tokens[4]) > 10 and len(script.finished) == 4 and not script.loads.done
    script.loads.reach(script.loads.record()[1])
    script.finish()
    assert [script.finished[at].reused_tokens for at in (5, 6)] == [48, 80]


def test_a_step_does_not_wait_for_the_stores_that_were_queued_beside_it():
    script = Script(10)
    script.run([0] * 81, [1] * 17)
    assert script.core.cache.pool.host.by_key and not script.stores.done


def test_a_preempted_request_runs_again_while_its_pages_are_still_being_stored(monkeypatch):
    monkeypatch.setattr(copier, "_PIECE_BYTES", 1)
    script = Script(6)
    script.add([0] * 30, 40), script.add([1] * 40, 15)
    script.finish()
    assert (script.finished[1].preemptions, script.finished[1].reused_tokens) == (1, 32)
    assert not script.finished[1].cached_tokens
    assert script.loads.done and script.stores.work


def test_a_page_whose_weights_were_never_checked_is_dropped_though_it_was_stored_later():
    script = Script(6)
    pool = script.core.cache.pool
    pool.note_gap()
    script.run([0] * 81)
    pool.note_gap()
    script.run([1] * 81)
    pool.note_check(same_weights=True)
    script.run([0] * 81, [1] * 81)
    assert [script.finished[at].reused_tokens for at in (2, 3)] == [0, 80]


@pytest.mark.parametrize("specs", [[KvSpec(2, 64, 64)] * 3, [KvSpec(1, 64, 512), KvSpec(0, 8, 8), KvSpec(3, 8, 24)]])
def test_blocks_go_to_any_slots_and_come_back_to_any_blocks(device, specs, monkeypatch):
    layout, rng, where = Layout(specs, torch.half), random.Random(0), torch.empty(0, device=device).device
    monkeypatch.setattr(copier, "_PIECE_BYTES", 20 * layout.block_bytes)
    queue = Queue() if device == "cpu" else CudaQueue(where)
    arena = Arena(layout, specs, 70, where, joined=True)
    arena.rows.memory.random_()
    pages = [tensor.view(torch.int16) for layer in arena.layers for tensor in layer]
    sources, places, targets = rng.sample(range(70), 43), rng.sample(range(50), 43), rng.sample(range(70), 43)
    expected = [tensor.index_put((torch.tensor(targets),), tensor[sources]) for tensor in pages]
    with queue.warming_up():
        copies = Copier(queue, arena.rows, 50)
        copies.store(dict(zip(places, sources, strict=True)))
        copies.load(dict(zip(places, targets, strict=True)))
        copies.precede_step(targets, 0)
    assert all(map(torch.equal, pages, expected))


FIRST, SECOND, THIRD = prompts_of(70, 90, 90)


def offloading(model, **options):
    return engine_for(model, 6, host_cache_bytes=32 * page_bytes(model), **options)


def answer(engine, prompt):
    """Its tokens, and how many of the prompt's were reused."""
    states = watch_requests(engine)
    return ids(engine.generate([prompt], 4))[0], states[0].finished.reused_tokens


@pytest.mark.parametrize("family", ["llama", "deepseek_dense"])
def test_evicted_prefixes_come_back_and_give_transformers_tokens(family):
    model = model_of(family)
    with offloading(model) as engine:
        expected = [stock_tokens(model, prompt, 4) for prompt in (FIRST, SECOND)]
        got = [answer(engine, prompt) for prompt in (FIRST, SECOND) * 2]
    assert got == list(zip(expected * 2, [0, 0, 64, 80], strict=True))


def test_preempted_requests_recompute_no_whole_page():
    model, prompts = tiny(), prompts_of(20, 40)
    with offloading(model) as engine:
        states = watch_requests(engine)
        assert ids(engine.generate(prompts, 50)) == [stock_tokens(model, prompt, 50) for prompt in prompts]
    assert states[1].finished.preemptions == 1 and states[1].finished.reused_tokens == 3 * PAGE_TOKENS


def test_a_prefix_from_host_memory_gives_what_one_that_stayed_does(device):
    model = tiny().to(device, torch.bfloat16)
    with engine_for(model) as roomy, offloading(model) as engine:
        for prompt in (FIRST, SECOND, THIRD) * 2:
            assert answer(engine, prompt) == answer(roomy, prompt)


@pytest.mark.parametrize(("quick_bytes", "evicts"), [(0, False), (0, True), (1 << 30, True)])
def test_no_stored_page_is_hit_after_the_weights_changed(quick_bytes, evicts, monkeypatch):
    monkeypatch.setattr(guard, "_QUICK_BYTES", quick_bytes)
    with offloading(model := tiny()) as engine:
        answer(engine, FIRST), answer(engine, SECOND)
        model.model.layers[0].self_attn.v_proj.weight.data.neg_()
        if evicts:  # pages of the old weights, perhaps before the check
            answer(engine, THIRD)
        for prompt in (FIRST, SECOND):
            assert answer(engine, prompt) == (stock_tokens(model, prompt, 4), 0)


def test_no_stored_page_is_hit_after_its_writers_logits_were_not_finite():
    with offloading(overflowing()) as engine:
        with engine.paused():  # the next request evicts its pages while its last step is in flight
            bad, other = engine.submit([*THIRD[:70], OVERFLOW], 1), engine.submit(SECOND, 1)
        with pytest.raises(RuntimeError, match="not finite"):
            bad.result()
        other.result()
        assert answer(engine, THIRD)[1] == 0


def test_a_failed_step_empties_the_host_cache_too():
    with offloading(model := tiny()) as engine:
        answer(engine, FIRST), answer(engine, SECOND)
        runner = engine._client.core.runner
        runner.launch = lambda step: 1 / 0
        with pytest.raises(RuntimeError):
            answer(engine, FIRST)
        del runner.launch
        assert [answer(engine, prompt)[1] for prompt in (FIRST, SECOND)] == [0, 0]
        assert answer(engine, FIRST) == (stock_tokens(model, FIRST, 4), 64)


def test_steps_launch_the_same_kernels():
    model, sizes = loaded(model_of("deepseek_dense").bfloat16()), Sizes(7, CONTEXT, 1, 2)
    assert startup.kernels_for(model, sizes._replace(host_blocks=3), H100) == startup.kernels_for(model, sizes, H100)


def test_closing_frees_the_host_memory(device):
    with offloading(tiny().to(device, torch.bfloat16)) as engine:
        answer(engine, FIRST), answer(engine, SECOND)
        memory = weakref.ref(engine._client.core.cache.pool.copier.stores.host)
    assert memory() is None


@pytest.mark.parametrize(
    ("family", "options", "error", "message"),
    [
        ("mistral", {}, ValueError, "is not implemented for a model with sliding windows"),
        ("qwen3_5", {}, ValueError, "is not implemented for a model with recurrent layers"),
        ("llama", {"prefix_cache": False}, ValueError, "needs prefix_cache"),
        ("llama", {"host_cache_bytes": 100}, ValueError, "is 100, but must be 0, or from one block"),
        ("llama", {"host_cache_bytes": 1 << 60}, ValueError, ".* less than the host's"),
        ("llama", {"host_cache_bytes": -1}, ValueError, "is -1"),
        ("llama", {"host_cache_bytes": "1GiB"}, TypeError, "must be a whole number"),
    ],
)
def test_refusals(family, options, error, message):
    with pytest.raises(error, match=f"host_cache_bytes {message}"):
        engine_for(model_of(family), **{"host_cache_bytes": 1 << 20} | options)


def test_several_ranks_are_refused_before_a_weight_is_read():
    limits = startup.Limits.checked(4, None, 64, True, None, 1 << 20)
    with pytest.raises(ValueError, match="host_cache_bytes is not implemented for tensor parallelism"):
        startup.prepare(open_source(tiny(), None), None, limits, SimpleNamespace(size=2))
