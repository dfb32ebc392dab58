"""One GPU's share of a step: its arithmetic, its time by a roofline, and its memory. Times are in microseconds."""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from warploom.planner.decoder import Decoder, Layer
from warploom.planner.layouts import Layout
from warploom.planner.systems import Gpu

PHASES = ("decode", "prefill", "train")
VALUE, GRADIENT, OPTIMIZER = 2, 4, 12  # bytes of an activation or trained weight; in fp32; Adam's three fp32 values
# Assumed shares of the data sheet's figures, and what a kernel takes beyond its work.
GEMM_RATE, ATTENTION_RATE, MEMORY_RATE, KERNEL_GAP = 0.72, 0.55, 0.9, 3.0
GIB = 2**30  # a GPU of "80 GB" has about 80 GiB
_MICRO_BATCH_TOKENS = 4096  # enough for GEMMs to reach their full rate

Layers = tuple[tuple[Layer, int], ...]  # each kind, with its count


@dataclass(frozen=True, kw_only=True)
class Workload:
    phase: str
    batch: int  # sequences, over all replicas
    length: int
    micro_batch: int | None = None
    weight_bits: int = 16
    kv_bits: int = 16
    recompute: bool = False
    shard_optimizer: bool = True

    @property
    def training(self) -> bool:
        return self.phase == "train"

    @property
    def new_tokens(self) -> int:
        """Of each sequence."""
        return 1 if self.phase == "decode" else self.length

    @property
    def passes(self) -> int:
        """Through each layer: forward, perhaps forward again, and backward."""
        return 2 + self.recompute if self.training else 1

    def keys_held(self, layer: Layer) -> int:
        return min(self.length, layer.window or self.length)


class Stage(NamedTuple):
    """A pipeline stage, or several that are alike."""

    layers: Layers
    depth: int
    routed: int
    position: int  # of the earliest
    last: bool
    copies: int


def stages(model: Decoder, count: int) -> list[Stage]:
    """Spare layers go to the first stages, since the last has the output layer."""
    each, spare = divmod(len(model.layers), count)
    found: dict[object, Stage] = {}
    for index in range(count):
        start = index * each + min(index, spare)
        held, last = model.layers[start : start + each + (index < spare)], index == count - 1
        layers = tuple(sorted(Counter(held).items()))
        key = layers, index == 0, last
        stage = found.get(key, Stage(layers, len(held), sum(layer.routed for layer in held), index, last, 0))
        found[key] = stage._replace(copies=stage.copies + 1)
    return list(found.values())


class Memory(NamedTuple):
    """Bytes on one GPU."""

    weights: float
    kv_cache: float
    activations: float
    gradients: float
    optimizer: float

    def __str__(self) -> str:
        """In GiB."""
        parts = self._asdict().items()
        return ", ".join(f"{name.replace('kv_', 'KV ')} {size / GIB:,.1f}" for name, size in parts if size)


def _attention_flops(model: Decoder, work: Workload, layer: Layer) -> float:
    """For a new token, on average. Masked scores do not count."""
    keys, width = float(work.keys_held(layer)), model.key_dim + model.value_dim
    if work.phase != "decode":
        keys -= keys * (keys - 1) / 2 / work.length
    elif model.latent:  # scores and sums are taken on the compressed vectors themselves
        width = 2 * model.latent.rank + model.latent.rotated
    return 2 * model.heads * keys * width


def useful_flops(model: Decoder, work: Workload) -> float:
    """Of the whole step, as MFU counts them: without recomputation, or work that several GPUs repeat."""
    experts = model.top_k * model.expert_weights
    token = sum(
        2 * (model.attention_weights() + model.dense_weights(layer) + layer.routed * experts)
        + _attention_flops(model, work, layer)
        for layer in model.layers
    )
    head = 2 * model.vocab * model.hidden
    return work.batch * (3 * work.length * (token + head) if work.training else work.new_tokens * token + head)


class _Sums(NamedTuple):
    """Over the layers of a stage."""

    time: float
    dense: float  # weights outside the routed experts
    cache: float  # bytes for one sequence
    activations: float
    working: float  # the most activations of any one layer


class _Figures:
    """A GPU's layers on one micro-batch. They do not depend on the numbers of stages and replicas."""

    def __init__(self, model: Decoder, work: Workload, layout: Layout, gpu: Gpu, micro_batch: int) -> None:
        self.model, self.work, self.layout, self.gpu, self.micro_batch = model, work, layout, gpu, micro_batch
        self.tokens = micro_batch * work.new_tokens
        self.hidden_bytes = self.tokens * model.hidden * VALUE
        self.own_hidden_bytes = self.hidden_bytes / (layout.tensor if layout.sequence else 1)
        figures = self._time, self._dense, self._cache_bytes, self._activation_bytes
        self._each = {layer: [figure(layer) for figure in figures] for layer in set(model.layers)}
        self.sums = functools.cache(self._add_up)

    def _add_up(self, layers: Layers) -> _Sums:
        rows = [[count * figure for figure in self._each[layer]] for layer, count in layers]
        return _Sums._make([*map(sum, zip(*rows, strict=True)), max([self._each[layer][-1] for layer, _ in layers])])

    def _dense(self, layer: Layer) -> float:
        return self.model.attention_weights(self.layout.tensor) + self.model.dense_weights(layer, self.layout.tensor)

    def kernel(self, flops: float, nbytes: float, rate: float = GEMM_RATE) -> float:
        return max(flops / (rate * self.gpu.tflops * 1e6), nbytes / (MEMORY_RATE * self.gpu.memory_bandwidth * 1e3))

    def gemm(self, weights: float, rows: float, bits: int | None = None) -> float:
        return self.kernel(2 * weights * rows, weights * (bits or self.work.weight_bits) / 8)

    def _experts(self) -> float:
        """Routing is taken to be even. Only the experts that get a token are read."""
        model, layout = self.model, self.layout
        tokens = self.tokens * layout.expert_shards / layout.tensor
        touched = model.experts * (1 - (1 - model.top_k / model.experts) ** tokens)
        # A GPU with few experts cannot read less than one, and the others wait for it.
        touched = max(touched, layout.expert)
        return self.gemm(touched * model.expert_weights / layout.expert_shards, max(1, tokens * model.top_k / touched))

    def _cache_bytes(self, layer: Layer) -> float:
        """Of one sequence."""
        return self.work.keys_held(layer) * self.model.cached(self.layout.tensor) * self.work.kv_bits / 8

    def _time(self, layer: Layer) -> float:
        model, tensor = self.model, self.layout.tensor
        flops = self.tokens * _attention_flops(model, self.work, layer) / tensor
        time = self.kernel(flops, self.micro_batch * self._cache_bytes(layer), ATTENTION_RATE)
        time += self.gemm(self._dense(layer), self.tokens)
        time += self.kernel(0, 8 * self.own_hidden_bytes)  # two residual sums and two norms
        # Four GEMMs and attention; a mixture adds routing, sorting and combining.
        return time + (self._experts() + 8 * KERNEL_GAP if layer.routed else 5 * KERNEL_GAP)

    def _activation_bytes(self, layer: Layer) -> float:
        """What a layer's backward pass needs, with attention that stores no scores."""
        model, tensor = self.model, self.layout.tensor
        width = model.shared_ffn + model.top_k * model.expert_ffn if layer.routed else model.ffn
        cut = model.heads * (model.key_dim + model.value_dim) + model.ffn_matrices * width
        cut += layer.routed * 2 * model.top_k * model.hidden  # an expert's input and output
        return 4 * self.own_hidden_bytes + self.tokens * (cut / tensor + model.cached(tensor)) * VALUE


_figures = functools.lru_cache(1024)(_Figures)  # the thousands of layouts in a ranking have a few hundred among them


class Share:
    """What a GPU does under a layout. Times are for one micro-batch."""

    def __init__(self, model: Decoder, work: Workload, layout: Layout, gpu: Gpu) -> None:
        self.model, self.work, self.layout, self.gpu = model, work, layout, gpu
        self.sequences = -(-work.batch // layout.data)
        largest = -(-self.sequences // layout.pipeline)  # that gives every stage something to do
        if work.phase != "decode":
            largest = min(largest, max(1, _MICRO_BATCH_TOKENS // work.length))
        self.micro_batches = -(-self.sequences // (work.micro_batch or largest))
        self.micro_batch = -(-self.sequences // self.micro_batches)
        within = Layout(layout.tensor, 1, 1, layout.expert, layout.sequence)
        self._figures = figures = _figures(model, work, within, gpu, self.micro_batch)
        self.hidden_bytes, self.own_hidden_bytes = figures.hidden_bytes, figures.own_hidden_bytes
        self.logit_rows = figures.tokens if work.training else self.micro_batch
        self.table = model.vocab * model.hidden / layout.tensor
        self.expert_copies = layout.tensor * layout.data // layout.expert_shards
        self._expert_share = model.experts * model.expert_weights / layout.expert_shards

    def compute(self, stage: Stage) -> float:
        """A backward pass is two forward ones."""
        work, body = self.work, self._figures.sums(stage.layers).time
        head = stage.last * (self._figures.gemm(self.table, self.logit_rows, 16) + KERNEL_GAP)
        return (work.passes + 1) * body + 3 * head if work.training else body + head

    def weights(self, stage: Stage) -> tuple[float, float, float]:
        """How many this GPU holds: in layers outside the routed experts, in those experts, and in embeddings."""
        tables = (stage.position == 0) + stage.last
        tables = min(tables, 1) if self.model.tied else tables
        return self._figures.sums(stage.layers).dense, stage.routed * self._expert_share, tables * self.table

    def _updated(self, dense: float, experts: float, tables: float) -> float:
        """How many weights this GPU's optimizer looks after."""
        if not self.work.shard_optimizer:
            return dense + experts + tables
        return (dense + tables) / self.layout.data + experts / self.expert_copies

    def update(self, stage: Stage) -> float:
        return self._figures.kernel(0, self._updated(*self.weights(stage)) * (GRADIENT + 2 * OPTIMIZER + VALUE))

    def memory(self, stage: Stage) -> Memory:
        work, (dense, experts, tables) = self.work, self.weights(stage)
        weights = (dense + experts) * work.weight_bits / 8 + tables * VALUE
        logits = stage.last * self.logit_rows * self.model.vocab * GRADIENT
        _, _, cache, activations, working = self._figures.sums(stage.layers)
        if not work.training:
            return Memory(weights, self.sequences * cache, working + logits, 0, 0)
        waiting = min(self.micro_batches, self.layout.pipeline - stage.position)  # one forward, one backward
        saved = waiting * stage.depth * self.own_hidden_bytes + working if work.recompute else waiting * activations
        gradients, optimizer = (dense + experts + tables) * GRADIENT, self._updated(dense, experts, tables) * OPTIMIZER
        return Memory(weights, 0, saved + logits / self.layout.tensor, gradients, optimizer)
