"""Random arrivals, stops and cancellations in a tight cache, against a device that remembers every slot."""

import random
from array import array
from collections import Counter
from itertools import pairwise

import pytest
from engine_blocks import MODELS, cache_for, slots

from warploom.engine.layout import PAGE_TOKENS
from warploom.engine.messages import Add
from warploom.engine.runner import buckets
from warploom.engine.scheduler import Scheduler
from warploom.engine.sequence import NO_BLOCK, Sequence


def scheduler_for(blocks, max_batch, max_step_tokens, prefix_cache=True, model="full"):
    return Scheduler(cache_for(model, blocks, prefix_cache), max_batch, max_step_tokens)


def sequence_of(prompt, max_new_tokens, kind=Sequence):
    return kind(Add((0, 0), array("i", prompt), max_new_tokens))


def following(tokens):
    return hash(tuple(tokens)) % 3  # few values, so that answers share pages too


class Device:
    """A slot of a page holds the whole prefix that its keys depend on, and so does a state."""

    def __init__(self, model):
        self.model, self.blocks, self.sampled = model, {}, []

    def run(self, step):
        touched = [slots(self.model, *chunk[:3]) for chunk in step.chunks]
        users = Counter(block for reads, writes in touched for block in {block for block, _, _ in reads + writes})
        assert all(users[block] == 1 for _, writes in touched for block, _, _ in writes), (
            "a written block has another user"
        )
        answers = []
        for (sequence, start, end, source), (reads, writes) in zip(step.chunks, touched, strict=True):
            new = sequence.tokens[start:end].tolist() if source is None else [self.sampled[source]]
            tokens = sequence.tokens[:start].tolist() + new
            assert len(tokens) == end
            assert all(self.blocks[block][place] == tokens[:length] for block, place, length in reads)
            for block, place, length in writes:
                if place in (0, "state"):
                    self.blocks[block] = {}
                self.blocks[block][place] = tokens[:length]
            answers.append(following(tokens))
        self.sampled = answers[: step.sampled]
        return self.sampled


def check_blocks(scheduler):
    cache, pool, held = scheduler.cache, scheduler.cache.pool, Counter()
    for sequence in scheduler.running:
        own = [block for block in (*sequence.block_table, *sequence.state) if block != NO_BLOCK]
        assert len(own) <= cache.layout.blocks(sequence.length, scheduler.max_step_tokens)
        held.update(own + sequence.source)
    assert pool.holders == [held[block] for block in range(len(pool.holders))]
    assert sorted([*pool.blank, *pool.passed, *pool.kept]) == [block for block, n in enumerate(pool.holders) if not n]
    assert pool.keys.keys() >= {*pool.passed, *pool.kept} and pool.keys.keys().isdisjoint(pool.blank)
    assert pool.by_key == {key: block for block, key in pool.keys.items()}
    assert not any(sequence.block_table or sequence.state for sequence in scheduler.waiting)


def simulate(seed, model):
    rng = random.Random(seed)
    blocks, batch = rng.randint(2, 12) * len(MODELS[model]) - rng.randrange(len(MODELS[model])), rng.randint(1, 6)
    budget, seen = batch + rng.choice([0, 3, 16, 200]), Counter()
    scheduler, device = scheduler_for(blocks, batch, budget, bool(seed % 5), model), Device(model)
    room = max(length for length in range(101) if scheduler.cache.layout.blocks(length, budget) <= blocks)
    stems = [[rng.randrange(3) for _ in range(room)] for _ in range(2)]
    live, flight, to_come = {}, None, 25  # each live sequence's length at which it stops, in order of arrival

    def end(sequence):
        scheduler.remove(sequence)
        del live[sequence]
        seen.update(preemptions=sequence.preemptions, reused=sequence.reused_tokens)

    while to_come or live or flight:
        while to_come and rng.random() < 0.3:
            length, to_come = rng.randint(1, rng.choice([PAGE_TOKENS, room]) - 1), to_come - 1
            shared = rng.choice([length, rng.randint(0, length)])
            prompt = rng.choice(stems)[:shared] + [rng.randrange(3) for _ in range(length - shared)]
            sequence = sequence_of(prompt, rng.randint(1, room - length))
            live[sequence] = min(sequence.final_length, rng.randint(length + 1, 2 * room))
            scheduler.add(sequence)
        if live and rng.random() < 0.02:
            end(rng.choice(list(live)))
        oldest = next((sequence for sequence in live if sequence.length < sequence.final_length), None)
        step = scheduler.plan()
        assert oldest is None or oldest in (c.sequence for c in step.chunks), (
            "the oldest request must run in every step"
        )
        assert len(step.chunks) <= batch and step.tokens == sum(c.end - c.start for c in step.chunks) <= budget
        assert all(
            c.start < c.end and (c.end == c.sequence.length) == (n < step.sampled) for n, c in enumerate(step.chunks)
        )
        check_blocks(scheduler)
        before, flight = flight, (step.chunks, device.run(step)) if step.chunks else None
        scheduler.advance(step)
        for chunk, token in zip(*before or ((), ()), strict=False):
            if (sequence := chunk.sequence) not in live:
                seen["surplus"] += 1
                continue
            assert token == following(sequence.tokens)
            sequence.tokens.append(token)
            if len(sequence.tokens) == live[sequence]:
                end(sequence)
    assert scheduler.cache.pool.free == blocks and not scheduler.running and not scheduler.waiting
    return seen


@pytest.mark.parametrize("model", MODELS)
def test_no_block_leaks_or_has_two_writers_and_nothing_starves(model):
    seen = sum((simulate(seed, model) for seed in range(30)), Counter())
    assert min(seen["preemptions"], seen["reused"], seen["surplus"]) > 20


def simulate_overflows(seed, model):
    """A bad token spoils its whole chunk and whatever reads that. Only sequences that hold one may fail."""
    rng, bad = random.Random(seed), 9
    scheduler = scheduler_for(rng.randint(7, 20) * len(MODELS[model]), 4, rng.choice([20, 40, 200]), model=model)
    spoiled, seen = {}, Counter()
    stem, live, flight, to_come = [rng.randrange(3) for _ in range(80)], set(), [], 30

    def run(sequence, start, end, _):
        reads, writes = slots(model, sequence, start, end)
        failed = bad in sequence.tokens[start:end] or any(spoiled[slot[:2]] for slot in reads)
        spoiled.update({slot[:2]: failed for slot in writes})
        return sequence, end, failed

    def end(sequence, how):
        scheduler.remove(sequence)
        live.remove(sequence)
        seen[how] += 1

    while to_come or live:
        while to_come and rng.random() < 0.4:
            prompt, to_come = stem[: rng.randint(1, 80)] + rng.choice([[], [], [bad]]) + stem[:9], to_come - 1
            live.add(sequence := sequence_of(prompt, rng.randint(1, 9)))
            scheduler.add(sequence)
        if scheduler.running and rng.random() < 0.1:
            end(rng.choice(scheduler.running), "cancelled")
        step = scheduler.plan()
        check_blocks(scheduler)
        before, flight = flight, [run(*chunk) for chunk in step.chunks][: step.sampled]
        scheduler.advance(step)
        for sequence, length, failed in before:
            if sequence not in live or length != len(sequence.tokens):
                continue
            if not failed:
                assert bad not in sequence.tokens
                scheduler.cache.confirm(sequence)
                sequence.tokens.append(0)
                if len(sequence.tokens) == sequence.final_length:
                    end(sequence, "finished")
            elif scheduler.reject(sequence):
                seen["healthy reruns"] += bad not in sequence.tokens
            else:
                assert bad in sequence.tokens
                end(sequence, "failed")
    assert not any(scheduler.cache.pool.holders) and not scheduler.waiting
    return seen


@pytest.mark.parametrize(("model", "least"), [("full", 50), ("everything", 5)])
def test_an_overflow_fails_no_other_sequence(model, least):
    seen = sum((simulate_overflows(seed, model) for seed in range(160)), Counter())
    assert min(seen[how] for how in ("healthy reruns", "failed", "finished", "cancelled")) > least


def test_leaving_the_queue_looks_at_no_other_sequence():
    class Untouchable(Sequence):
        __hash__ = object.__hash__

        def __eq__(self, other):
            pytest.fail("the queue was searched")

    scheduler, sequences = scheduler_for(1, 1, 1), [sequence_of([1], 1, Untouchable) for _ in range(9)]
    for sequence in sequences:
        scheduler.add(sequence)
    for sequence in reversed(sequences):
        scheduler.remove(sequence)
    assert not scheduler.waiting


def stepped(scheduler):
    scheduler.advance(step := scheduler.plan())
    return step


def test_a_long_prompt_goes_in_chunks_beside_a_decode():
    scheduler, short, long = scheduler_for(20, 2, 33), sequence_of([1], 9), range(80)
    scheduler.add(short)
    stepped(scheduler)
    scheduler.add(sequence_of(long, 1))
    spans = []
    for _ in range(3):
        step = stepped(scheduler)
        short.tokens.append(0)
        spans.append(([(chunk.start, chunk.end) for chunk in step.chunks], step.sampled))
    assert spans == [([(1, 2), (0, 32)], 1), ([(2, 3), (32, 64)], 1), ([(3, 4), (64, 80)], 2)]


def test_prompts_that_arrive_together_compute_their_prefix_once():
    scheduler = scheduler_for(20, 4, 1000)
    for last in range(4):
        scheduler.add(sequence_of([*range(64), last], 1))
    assert [stepped(scheduler).tokens for _ in range(3)] == [65, 3, 0]


def answer(scheduler, prompt, new):
    """Runs one request alone. Returns it, and the most blocks that were held."""
    scheduler.add(sequence := sequence_of(prompt, new))
    most = 0
    while len(sequence.tokens) < sequence.final_length:
        late = sequence.length - len(sequence.tokens)
        step = scheduler.plan()
        most = max(most, sum(scheduler.cache.pool.holders))
        scheduler.advance(step)
        sequence.tokens.extend([prompt[0]] * late)
    return sequence, most


def test_a_window_costs_only_itself_and_a_chunk():
    _, most = answer(scheduler_for(1000, 1, 32, model="window"), [*range(1000)], 1000)
    assert most == 4


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("dropped", [0, 200])
def test_chats_that_take_turns_hit_the_cache_though_it_cannot_keep_all_that_they_pass(model, dropped):
    """A template may drop an answer's reasoning, so that the next turn goes on from the prompt before."""
    chats, asked, turns = [[chat] for chat in range(4)], [0] * 4, 3
    scheduler = scheduler_for(4 * (turns * 500 // PAGE_TOKENS * (model != "window") + 24), 1, 48, model=model)
    for _ in range(turns):
        for index, chat in enumerate(chats):
            known = asked[index] if dropped else len(chat) - 2  # the last two tokens of an answer come too late
            sequence, _ = answer(scheduler, prompt := [*chat, *range(10, 309)], 200)
            assert sequence.reused_tokens >= known - PAGE_TOKENS
            chats[index], asked[index] = sequence.tokens[: len(sequence.tokens) - dropped].tolist(), len(prompt)


def test_a_state_is_kept_where_prompts_were_seen_to_branch():
    scheduler = scheduler_for(100, 4, 1000, model="recurrent")
    reused = [answer(scheduler, [*range(70), *[last] * 50], 1)[0].reused_tokens for last in range(3)]
    assert reused == [0, 0, 64]


def test_prompts_that_stop_for_a_snapshot_still_share_a_step():
    scheduler = scheduler_for(100, 4, 1000, model="recurrent")
    for first in range(4):
        scheduler.add(sequence_of([first] * 40, 1))
    assert [stepped(scheduler).tokens for _ in range(3)] == [4 * 32, 4 * 8, 0]


def test_a_snapshot_is_never_the_cause_of_a_preemption():
    """All four pass the end of a page in one step, with just the room for their new pages."""
    scheduler, sequences = scheduler_for(4 * 4, 4, 100, model="recurrent"), [sequence_of([n] * 9, 20) for n in range(4)]
    for sequence in sequences:
        scheduler.add(sequence)
    for _ in range(20):
        assert stepped(scheduler).sampled == 4
        for sequence in sequences:
            sequence.tokens.append(0)


@pytest.mark.parametrize("largest", [1, 5, 64, 2304, 65536])
def test_buckets_are_few_and_close(largest):
    sizes = buckets(16, 128, largest)
    assert sizes[-1] == largest and len(sizes) < 64
    assert all(0 < above - below <= max(128, below // 8) for below, above in pairwise(sizes))
