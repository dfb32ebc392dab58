"""Caches of every kind with no model, and the places in them that a chunk touches."""

import torch

from warploom.engine.cache import KVCache
from warploom.engine.layout import PAGE_TOKENS, WHOLE, Layout
from warploom.engine.sequence import NO_BLOCK
from warploom.models.state import KvSpec, RecurrentSpec

FULL, STATE = KvSpec(1, 8, 8), RecurrentSpec((((PAGE_TOKENS, 16), None),))  # each fills a block
MODELS = {
    "full": [FULL],
    "window": [FULL._replace(window=24)],
    "windows": [FULL._replace(window=1), FULL._replace(window=17), FULL],
    "recurrent": [STATE, STATE, FULL],
    "everything": [STATE, FULL._replace(window=33), FULL],
}


def cache_for(model, blocks, prefix_cache=True):
    return KVCache(Layout(MODELS[model], torch.half), blocks, prefix_cache)


def slots(model, sequence, start, end):
    """Those that the chunk reads, and those that it writes: a block, a place in it, and the tokens it stands for."""
    windows = sorted(spec.window or WHOLE for spec in MODELS[model] if isinstance(spec, KvSpec))
    reads = [(block, "state", start) for block in sequence.source or sequence.state if start]
    writes = [(block, "state", end) for block in sequence.state]
    for group, window in enumerate(windows):
        table = sequence.block_table[group :: len(windows)]
        for at in range(max(0, start + 1 - window), end):
            (reads if at < start else writes).append((table[at // PAGE_TOKENS], at % PAGE_TOKENS, at + 1))
    assert all(block != NO_BLOCK for block, _, _ in reads + writes)
    return reads, writes
