import contextlib
import copy
import dataclasses
import random
import threading
import time
from collections import deque
from functools import cache

import pytest
import torch
import transformers

import warploom as wl
from warploom.engine.layout import Arena, Layout
from warploom.engine.queues import Queue
from warploom.models.families import describe
from warploom.models.loader import load, open_source
from warploom.models.shard import Shard

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
VOCABULARY, CONTEXT, PATIENCE = 512, 256, 120
OVERFLOW = VOCABULARY - 1
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.1,
    "eos_token_id": None,
}


def tiny(kind="llama", **options):
    """Fresh biases are zero and fresh norms the identity, which would hide a lost one."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SHAPE | options))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, values in model.named_parameters():
        if values.ndim == 1:
            values.data.normal_(name.endswith("weight"), 0.2)
    return model


def cast(model, device, dtype):
    """Frequencies stay in fp32, as they do in a loaded model."""
    model = copy.deepcopy(model).to(device)
    for weight in model.state_dict(keep_vars=True).values():
        weight.data = weight.data.to(dtype)
    return model


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def overflowing(device="cpu"):
    """In fp16, where the token OVERFLOW and no other overflows the first MLP."""
    model = tiny(num_hidden_layers=3).to(device, torch.float16)
    embedding, layer = model.model.embed_tokens.weight.data, model.model.layers[0]
    embedding[:, 0], embedding[OVERFLOW, 0], layer.self_attn.o_proj.weight.data[0] = 0, 100, 0
    layer.mlp.gate_proj.weight.data[0, 0] = layer.mlp.up_proj.weight.data[0, 0] = 100
    model.lm_head.weight.data[OVERFLOW] = 0
    return model


@cache
def real_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL)


def prompts_of(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(VOCABULARY) for _ in range(length)] for length in lengths]


def loaded(model_or_name, rank=0, ranks=1, scheme=None):
    return load(open_source(model_or_name, torch.device("cpu")), Shard(rank, ranks), scheme)


def page_bytes(model):
    """Of a page in every layer, and a recurrent state."""
    layout = Layout.fitting(describe(model.config).state_specs(Shard()), model.dtype)
    return layout.block_bytes * len(layout.groups)


def engine_for(model, pages=64, **options):
    options = {"max_batch": 4, "max_step_tokens": 64} | options
    return wl.Engine(model, kv_cache_bytes=pages * page_bytes(model), **options)


def ids(results):
    return [result.token_ids for result in results]


def stock_tokens(model, prompt, new, **options):
    given = torch.tensor([prompt], device=model.device)
    out = model.generate(given, attention_mask=torch.ones_like(given), max_new_tokens=new, do_sample=False, **options)
    return out[0, len(prompt) :].tolist()


def whole_prompt(decoder, tokens):
    """The batch of one prefill, in a cache of its own."""
    layout = Layout(decoder.largest_state_specs, decoder.embedding.dtype)
    starts, count = torch.tensor([0, len(tokens)], device=tokens.device), layout.blocks(len(tokens), len(tokens))
    arena, blocks = Arena(layout, decoder.state_specs, count, tokens.device), torch.arange(count, device=tokens.device)
    table, state = blocks.split([count - layout.state_blocks, layout.state_blocks])
    states = torch.stack([state, torch.full_like(state, -1)])[..., None]
    return arena.fence(tokens, torch.arange(len(tokens), device=tokens.device), table[None], states, starts[1:], starts)


def pages_held(engine):
    return sum(engine._client.core.cache.pool.holders)


def watch_requests(engine):
    """A list that gains the state of every request submitted from now on."""
    states, add = [], engine._client.add
    engine._client.add = lambda new: (states.extend(new), add(new))
    return states


@contextlib.contextmanager
def only_replays(*engines):
    """Inside, nothing compiles or falls back, and the only launches outside a graph are those of checksums."""
    before, weights = wl.stats(), []
    for watch in (engine._client.watch for engine in engines):
        watch.checksum = lambda real=watch.checksum, own=watch.weights: (weights.append(len(own)), real())[1]
    yield
    launches = sum(weights) if engines[0]._model.device.type == "cuda" else 0
    assert wl.stats() == dataclasses.replace(before, launches=before.launches + launches)
    for engine in engines:
        del engine._client.watch.checksum


class Gate:
    """Lets an engine launch only so many steps, so that a test knows where it is."""

    def __init__(self, engine):
        self.permits, self.reached, runner = threading.Semaphore(0), threading.Semaphore(0), engine._client.core.runner
        launch = runner.launch

        def held(*arguments):
            self.reached.release()
            assert self.permits.acquire(timeout=PATIENCE)
            return launch(*arguments)

        runner.launch = held

    def hold_after(self, steps):
        for _ in range(steps):
            self.permits.release()
        for _ in range(steps + 1):
            assert self.reached.acquire(timeout=PATIENCE)

    def open(self):
        self.permits.release(10_000)


class LateQueue(Queue):
    """Does everything as late as a GPU may: only when the host waits for it."""

    def __init__(self):
        self.work, self.most_marks = deque(), 0

    def copy(self, target, source):
        self.work.append(lambda: target.copy_(source))

    def run(self, program):
        self.work.append(program)

    def mark(self, slot):
        self.work.append(slot)
        self.most_marks = max(self.most_marks, sum(isinstance(item, int) for item in self.work))

    def wait(self, slot):
        while slot in self.work:
            if callable(item := self.work.popleft()):
                item()
