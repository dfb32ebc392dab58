"""Random arrivals, stops and cancellations in a tight cache, against a device that remembers every slot."""

import random
from array import array
from collections import Counter
from itertools import pairwise

import pytest

from warploom.engine.cache import KVCache
from warploom.engine.messages import Add
from warploom.engine.runner import buckets
from warploom.engine.scheduler import Scheduler
from warploom.engine.sequence import PAGE_TOKENS, Sequence, pages_for


def scheduler_for(pages, max_batch, max_step_tokens, prefix_cache=True):
    return Scheduler(KVCache([], pages, None, prefix_cache), max_batch, max_step_tokens)


def sequence_of(prompt, max_new_tokens, kind=Sequence):
    return kind(Add((0, 0), array("i", prompt), max_new_tokens))


def following(tokens):
    return hash(tuple(tokens)) % 3  # few values, so that answers share pages too


class Device:
    """A slot holds the whole prefix that its keys depend on."""

    def __init__(self):
        self.slots, self.sampled = {}, []

    def run(self, step):
        written = [{c.sequence.block_table[at // PAGE_TOKENS] for at in range(c.start, c.end)} for c in step.chunks]
        users = Counter(page for chunk in step.chunks for page in chunk.sequence.block_table)
        assert all(users[page] == 1 for pages in written for page in pages), "a page that is written has another user"
        answers = []
        for sequence, start, end, source in step.chunks:
            new = sequence.tokens[start:end].tolist() if source is None else [self.sampled[source]]
            tokens = sequence.tokens[:start].tolist() + new
            assert len(tokens) == end
            for at in range(end):
                slot, prefix = (
                    (sequence.block_table[at // PAGE_TOKENS], at % PAGE_TOKENS),
                    hash(tuple(tokens[: at + 1])),
                )
                if at >= start:
                    self.slots[slot] = prefix
                assert self.slots[slot] == prefix
            answers.append(following(tokens))
        self.sampled = answers[: step.sampled]
        return self.sampled


def check_pages(scheduler):
    pool, held = scheduler.cache.pool, Counter(page for sequence in scheduler.running for page in sequence.block_table)
    assert pool.holders == [held[page] for page in range(len(pool.holders))]
    assert sorted(pool.free) == [page for page, count in enumerate(pool.holders) if not count]
    assert pool.by_digest == {digest: page for page, digest in pool.digests.items()}
    assert not any(sequence.block_table for sequence in scheduler.waiting)


def simulate(seed):
    rng = random.Random(seed)
    pages, batch = rng.randint(2, 12), rng.randint(1, 6)
    budget, room = batch + rng.choice([0, 3, 16, 200]), min(pages * PAGE_TOKENS, 100)
    scheduler, device, seen = scheduler_for(pages, batch, budget, bool(seed % 5)), Device(), Counter()
    stems = [[rng.randrange(3) for _ in range(room)] for _ in range(2)]
    live, flight, to_come = {}, None, 25  # each live sequence's length at which it stops, in order of arrival

    def end(sequence):
        scheduler.remove(sequence)
        del live[sequence]
        seen.update(preemptions=sequence.preemptions, reused=sequence.reused_tokens)

    while to_come or live or flight:
        while to_come and rng.random() < 0.3:
            length, to_come = rng.randint(1, room - 1), to_come - 1
            shared = rng.choice([length, rng.randint(0, length)])
            prompt = rng.choice(stems)[:shared] + [rng.randrange(3) for _ in range(length - shared)]
            sequence = sequence_of(prompt, rng.randint(1, room - length))
            live[sequence] = min(sequence.final_length, rng.randint(length + 1, 2 * room))
            scheduler.add(sequence)
        if live and rng.random() < 0.02:
            end(rng.choice(list(live)))
        oldest = next((sequence for sequence in live if sequence.length < sequence.final_length), None)
        step = scheduler.plan()
        assert oldest is None or step.chunks[0].sequence is oldest, "the oldest request must run in every step"
        assert len(step.chunks) <= batch and step.tokens == sum(c.end - c.start for c in step.chunks) <= budget
        assert all(c.start < c.end and pages_for(c.end) <= len(c.sequence.block_table) for c in step.chunks)
        check_pages(scheduler)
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
    assert len(scheduler.cache.pool.free) == pages and not scheduler.running and not scheduler.waiting
    return seen


def test_no_page_leaks_or_has_two_writers_and_nothing_starves():
    seen = sum(map(simulate, range(80)), Counter())
    assert min(seen["preemptions"], seen["reused"], seen["surplus"]) > 50


def simulate_overflows(seed):
    """A bad token spoils its whole chunk and whatever reads that. Only sequences that hold one may fail."""
    rng, bad = random.Random(seed), 9
    scheduler, spoiled, seen = scheduler_for(rng.randint(7, 20), 4, rng.choice([20, 40, 200])), {}, Counter()
    stem, live, flight, to_come = [rng.randrange(3) for _ in range(80)], set(), [], 30

    def run(sequence, start, end, _):
        slots = [(sequence.block_table[at // PAGE_TOKENS], at % PAGE_TOKENS) for at in range(end)]
        failed = bad in sequence.tokens[start:end] or any(spoiled[slot] for slot in slots[:start])
        spoiled.update(dict.fromkeys(slots[start:], failed))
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
        check_pages(scheduler)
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


def test_an_overflow_fails_no_other_sequence():
    seen = sum(map(simulate_overflows, range(160)), Counter())
    assert min(seen[how] for how in ("healthy reruns", "failed", "finished", "cancelled")) > 50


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


@pytest.mark.parametrize("largest", [1, 5, 64, 2304, 65536])
def test_buckets_are_few_and_close(largest):
    sizes = buckets(16, 128, largest)
    assert sizes[-1] == largest and len(sizes) < 64
    assert all(0 < above - below <= max(128, below // 8) for below, above in pairwise(sizes))
