"""A planned step on the device: one upload, the programs for its padded size, and one download.

A step with logprobs, or rows for the adjuster, has a second part, which is queued just before the next step.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from warploom.engine.adjuster import Adjuster
from warploom.engine.cache import KVCache
from warploom.engine.layout import PAGE_TOKENS, Arena, Layout
from warploom.engine.queues import SLOTS, Queue
from warploom.engine.scheduler import Step
from warploom.engine.scorer import Scorer, Span
from warploom.engine.sequence import NO_BLOCK, Chunk, Sequence
from warploom.models.decoder import Decoder
from warploom.ops.sample.api import sample
from warploom.ops.sample.choice import BYTE_BITS, CHOICE, WORDS
from warploom.runtime.integers import ceil_div

Programs = dict[tuple[str, int], Callable[[], None]]  # by kind, and padded size or the start of a slab
DECODE, MIXED, SAMPLE, SCORE, FINISH = "decode", "mixed", "sample", "score", "finish"
ROW_GRAIN, TOKEN_GRAIN, FEWEST_TOKENS = 8, 128, 16
_OUTCOME_WORDS = 2  # a row's token, and whether it failed
_GREEDY = bytes(CHOICE.size)
_FIELD_WORDS = 4  # every field starts at a multiple of 16 bytes


class Sizes(NamedTuple):
    blocks: int
    context: int
    max_batch: int
    max_step_tokens: int
    prefix_cache: bool = True
    page_tokens: int = PAGE_TOKENS
    host_blocks: int = 0


def buckets(smallest: int, grain: int, largest: int) -> list[int]:
    """Sizes that double up to the grain, and then grow by a grain or by up to an eighth."""
    sizes = [min(smallest, largest)]
    while (size := sizes[-1]) < largest:
        sizes.append(min(largest, size + min(size, max(grain, (1 << size.bit_length()) // 16))))
    return sizes


def _fitting(sizes: list[int], size: int) -> int:
    return sizes[bisect_left(sizes, size)]


class Fields(NamedTuple):
    """Parts of one int32 buffer: tensors on the device, arrays on the host, or just their sizes."""

    sampled: Any  # by the last step; the only part that is not uploaded
    tokens: Any
    sources: Any  # where in the buffer each token of the step is: among `tokens`, or among `sampled`
    query_starts: Any
    last_tokens: Any
    lengths: Any
    choices: Any
    states: Any
    table_columns: Any  # the block tables transposed, so that an upload ends with the longest sequence's pages


class _SecondPart(NamedTuple):
    chunks: dict[int, Chunk]  # by row, those that sample and need it
    choices: dict[int, bytes]  # of those that the adjuster samples
    spans: list[Span]

    def rows(self) -> list[tuple[int, Sequence]]:
        """Without those that stopped, were aborted or were rejected after the step had been launched."""
        chunks = self.chunks.items()
        return [(row, each) for row, (each, _, end, _) in chunks if not each.finished and end == len(each.tokens)]


class SeenTokens:
    """The tokens that a repetition penalty applies to. They stay on the device, where the newest is known first.

    A sequence keeps its bitmap while it samples in one step after another, and the sampler adds each token.
    """

    def __init__(self, rows: int, vocabulary: int, device: torch.device, queue: Queue) -> None:
        self.vocabulary, self.queue = vocabulary, queue
        self.bitmaps = torch.zeros(rows, ceil_div(vocabulary, BYTE_BITS), dtype=torch.uint8, device=device)
        size = self.bitmaps.numel()
        buffers = (queue.staging(ceil_div(size, torch.int32.itemsize)) for _ in range(SLOTS))
        self.staging = [buffer.view(torch.uint8)[:size].view(rows, -1) for buffer in buffers]
        self.rows: dict[Sequence, int] = {}

    def place(self, chunks: list[Chunk], slot: int) -> dict[Sequence, int]:
        """The bitmap of each chunk's sequence. Where the host has all its tokens, this uploads a new one."""
        self.rows = {chunk.sequence: self.rows[chunk.sequence] for chunk in chunks if chunk.source is not None}
        if len(self.rows) < len(chunks):
            free = set(range(len(self.bitmaps))).difference(self.rows.values())
            for chunk in chunks:
                if chunk.source is None:
                    self._upload(chunk.sequence, free.pop(), slot)
        return self.rows

    def _upload(self, sequence: Sequence, row: int, slot: int) -> None:
        seen = np.zeros(self.vocabulary, bool)
        seen[np.array(sequence.tokens)] = True
        self.staging[slot][row].numpy()[:] = np.packbits(seen, bitorder="little")
        self.queue.copy(self.bitmaps[row], self.staging[slot][row])
        self.rows[sequence] = row


class Runner:
    def __init__(self, decoder: Decoder, sizes: Sizes, queue: Queue) -> None:
        self.decoder, self.sizes, self.queue = decoder, sizes, queue
        self.layout = layout = Layout(decoder.largest_state_specs, decoder.embedding.dtype, sizes.page_tokens)
        rows, tokens, self.width = sizes.max_batch, sizes.max_step_tokens, self._columns(sizes.context)
        self.row_buckets, self.token_buckets = buckets(1, ROW_GRAIN, rows), buckets(FEWEST_TOKENS, TOKEN_GRAIN, tokens)
        shapes = Fields(
            sampled=(rows, _OUTCOME_WORDS),
            tokens=(tokens,),
            sources=(tokens,),
            query_starts=(rows + 1,),
            last_tokens=(rows,),
            lengths=(rows,),
            choices=(rows * WORDS,),
            states=(2, layout.state_blocks, rows),
            table_columns=(self.width, rows),
        )
        *starts, words = accumulate((count + -count % _FIELD_WORDS for count in map(math.prod, shapes)), initial=0)
        self.starts = Fields(*starts)

        def split(buffer: Any) -> Fields:
            places = zip(starts, shapes, strict=True)
            return Fields(*(buffer[start : start + math.prod(shape)].reshape(shape) for start, shape in places))

        self.cache = KVCache(layout, sizes.blocks, sizes.prefix_cache)
        self.arena = Arena(
            layout, decoder.state_specs, sizes.blocks, decoder.embedding.device, joined=sizes.host_blocks > 0
        )
        self.buffer = decoder.embedding.new_zeros(words, dtype=torch.int32)
        self.hidden = decoder.embedding.new_zeros(tokens, decoder.embedding.shape[1])
        self.logits = decoder.embedding.new_empty(rows, decoder.logits_width)
        self.device = split(self.buffer)
        self.device.states.fill_(NO_BLOCK)
        # The host fills one while the device may still be reading the other.
        self.staging = [queue.staging(words) for _ in range(SLOTS)]
        self.hosts = [split(staging.numpy()) for staging in self.staging]
        self.downloads = [split(staging).sampled for staging in self.staging]
        self.seen = SeenTokens(rows, decoder.vocabulary, self.buffer.device, queue)
        self.adjuster = Adjuster(rows, decoder.vocabulary, self.buffer.device, queue)
        self.scorer = Scorer(rows, tokens, self.buffer.device, queue)
        self.second_parts: list[_SecondPart | None] = [None] * SLOTS
        self.unfinished: _SecondPart | None = None  # the newest step's, until it is queued
        self.block_tables = [[array("i")] * rows for _ in range(SLOTS)]  # what each slot's rows hold
        self.own_places = np.arange(tokens, dtype=np.int32) + self.starts.tokens
        self.graphs: Programs = {}
        self.slot = 0

    def _columns(self, tokens: int) -> int:
        return self.layout.pages(tokens) * len(self.layout.reaches)

    def programs(self) -> Programs:
        """Every one that a step can need, the largest first. Before the first step, they find only empty sequences."""
        by_rows = ((kind, self.row_buckets) for kind in (DECODE, SAMPLE, FINISH))
        kinds = (MIXED, self.token_buckets), (SCORE, self.scorer.slab_starts), *by_rows
        return {(kind, n): partial(self._compute, kind, n, self.width) for kind, sizes in kinds for n in sizes[::-1]}

    def _compute(self, kind: str, size: int, width: int) -> None:
        """DECODE is a whole step of one token a sequence. MIXED is the layers alone, which SAMPLE follows.

        After either, SCORE gives a slab of the prompts' logprobs, and FINISH is the second part.
        """
        fields, hidden = self.device, self.hidden[:size]
        if kind == SCORE:
            return self.scorer.compute_prompts(self.decoder.logits(self.hidden[size : size + self.scorer.slab]), size)
        if kind == FINISH:
            logits = self.logits[:size, : self.decoder.vocabulary]
            self.adjuster.compute(logits, self.seen.bitmaps, fields.sampled[:size])
            return self.scorer.compute_answers(logits, fields.sampled[:size, 0])
        if kind == SAMPLE:
            hidden = self.hidden.index_select(0, fields.last_tokens[:size])
        else:
            rows, query_starts = (size, None) if kind == DECODE else (self.sizes.max_batch, fields.query_starts)
            sequences = fields.table_columns[:width, :rows].T, fields.states[..., :rows], fields.lengths[:rows]
            self.decoder(self.arena.fence(self.buffer, fields.sources[:size], *sequences, query_starts), hidden)
        if kind != MIXED:
            choices = fields.choices[: size * WORDS].view(size, WORDS)
            sample(self.decoder.logits(hidden, self.logits[:size]), choices, self.seen.bitmaps, fields.sampled[:size])

    def _run(self, kind: str, size: int, width: int = 0) -> None:
        self.queue.run(self.graphs[kind, size] if self.graphs else partial(self._compute, kind, size, width))

    def launch(self, step: Step) -> int:
        """Returns the slot to collect, which must be done before the launch after next."""
        self._finish()
        slot = self.slot = (self.slot + 1) % SLOTS
        host, queue, rows = self.hosts[slot], self.queue, len(step.chunks)
        width = self._write_sequences(host, step)
        choices = self._choices(step, slot)
        second = self.second_parts[slot] = self._second_part(step, choices, slot)
        chosen = np.frombuffer(b"".join(choices), np.int32)
        host.choices[: len(chosen)], host.choices[len(chosen) :] = chosen, 0
        if step.tokens == rows:
            keys = [(DECODE, _fitting(self.row_buckets, rows))]
        else:
            ends = list(accumulate(chunk.end - chunk.start for chunk in step.chunks))
            host.query_starts[1 : rows + 1], host.query_starts[rows + 1 :] = ends, step.tokens
            host.last_tokens[:] = host.query_starts[1:] - 1
            keys = [(MIXED, _fitting(self.token_buckets, step.tokens))]
            keys += [(SAMPLE, _fitting(self.row_buckets, step.sampled))] if step.sampled else []
        keys += [(SCORE, start) for start in self.scorer.slabs(second.spans)] if second else []
        upload = slice(self.starts.tokens, self.starts.table_columns + width * self.sizes.max_batch)
        queue.copy(self.buffer[upload], self.staging[slot][upload])
        for key in keys:
            self._run(*key, width)
        self.unfinished = second
        if not second:
            self._download()
        return slot

    def _download(self) -> None:
        self.queue.copy(self.downloads[self.slot], self.device.sampled)
        self.queue.mark(self.slot)

    def _second_part(self, step: Step, choices: list[bytes], slot: int) -> _SecondPart | None:
        """It takes the adjuster's choices, so that the step's own sampler adds no token to their bitmaps."""
        if not any(each.adjusted or each.scored or each.fill_mask for each, _, _, _ in step.chunks):
            return None
        second = _SecondPart({}, {}, self.scorer.upload_prompts(step.chunks, slot, self.queue))
        for row, chunk in enumerate(step.chunks[: step.sampled]):
            if chunk.sequence.adjusted or chunk.sequence.fill_mask:
                second.choices[row], choices[row] = choices[row], _GREEDY
            if row in second.choices or chunk.sequence.scored:
                second.chunks[row] = chunk
        return second

    def _finish(self) -> None:
        """Queue the newest step's second part. The tokens of all earlier steps must be in their sequences."""
        second, self.unfinished, queue = self.unfinished, None, self.queue
        if not second:
            return
        if rows := second.rows():
            adjusted = [(row, each, second.choices[row]) for row, each in rows if row in second.choices]
            self.adjuster.upload(adjusted, queue)
            self.scorer.upload_answers(rows, queue)
            self._run(FINISH, _fitting(self.row_buckets, rows[-1][0] + 1))
        self.scorer.download(rows, second.spans, queue)
        self._download()

    def _choices(self, step: Step, slot: int) -> list[bytes]:
        chunks, choices = step.chunks[: step.sampled], []
        rows = self.seen.place([chunk for chunk in chunks if chunk.sequence.sampling.repetition_penalty], slot)
        for sequence, _, end, _ in chunks:
            temperature, top_p, top_k, penalty = sequence.sampling[:4]
            choices.append(CHOICE.pack(temperature, top_p, top_k, end, sequence.seed, penalty, rows.get(sequence, 0)))
        return choices

    def _write_sequences(self, host: Fields, step: Step) -> int:
        """Padding is sequences of length 0, and whatever valid tokens were there. Returns the widest table."""
        host.sources[:] = self.own_places
        place, lengths, block_tables = 0, [], self.block_tables[self.slot]
        for row, (sequence, start, end, source) in enumerate(step.chunks):
            if source is None:
                host.tokens[place : place + end - start] = sequence.tokens[start:end]
            else:
                host.sources[place] = source * _OUTCOME_WORDS
            if (pages := sequence.block_table) != block_tables[row]:  # seldom, and comparing is much the quicker
                host.table_columns[: len(pages), row] = block_tables[row] = pages[:]
            lengths.append(end)
            place += end - start
        host.lengths[: len(lengths)], host.lengths[len(lengths) :] = lengths, 0
        if self.layout.state_blocks:
            self._write_states(host.states, step.chunks)
        return self._columns(max(lengths))

    def _write_states(self, states: Any, chunks: list[Chunk]) -> None:
        states[:] = NO_BLOCK
        for row, (sequence, start, _, _) in enumerate(chunks):
            states[0, :, row] = sequence.state
            if start:
                states[1, :, row] = sequence.source or states[0, :, row]

    def collect(self, slot: int) -> list[list[int]]:
        """A token for each row of the step, and whether its logits were not finite. Only rows that sampled count.

        The tokens of all earlier steps must be in their sequences. This sets the `scores` of those that have them.
        """
        if slot == self.slot:
            self._finish()
        self.queue.wait(slot)
        outcomes = self.hosts[slot].sampled.tolist()
        if second := self.second_parts[slot]:
            self.scorer.read(second.rows(), second.spans, outcomes)
        return outcomes

    def drain(self) -> None:
        self.unfinished = None
        self.queue.mark(self.slot)
        self.queue.wait(self.slot)
