"""A model's step on a cluster: what it exchanges, how long it takes, and which layout is best."""

import bisect
import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from warploom.planner import layouts
from warploom.planner.decoder import Decoder
from warploom.planner.layouts import Cluster, Group, Layout
from warploom.planner.model import Cost, options
from warploom.planner.prediction import Prediction, predict
from warploom.planner.request import candidates, job_for, library_for
from warploom.planner.work import GIB, GRADIENT, VALUE, Memory, Share, Stage, Workload, stages, useful_flops

USABLE_MEMORY = 0.9
_LENGTH = attrgetter("microseconds")
_ROUNDING = 1e-9


class Exchange(NamedTuple):
    parallelism: str
    collective: str
    nbytes: int
    group: Group | None  # None for a send to the next stage


@dataclass(frozen=True)
class Step:
    """Times are in microseconds, along the path that the step waits for. Nothing overlaps on it."""

    layout: Layout
    micro_batch: int
    micro_batches: int
    memory: Memory  # of the fullest GPU
    computing: float
    communicating: float
    idle_share: float  # of an average GPU, as it waits for other stages
    exchanges: Counter[Exchange]

    @property
    def microseconds(self) -> float:
        return self.computing + self.communicating


class Ranking(NamedTuple):
    steps: list[Step]  # the fastest, in order
    fitting: int  # how many layouts fit in memory,
    too_large: int  # and how many do not


def _micro_batch_exchanges(share: Share, stage: Stage) -> Iterator[tuple[Exchange, int]]:
    model, work, layout = share.model, share.work, share.layout
    if layout.tensor > 1:
        group = Group(layout.tensor)
        # After attention and after the MLP. The embedding's sum comes going forward, and the output layer's going back.
        sums = 2 * stage.depth * work.passes + (stage.position == 0) + (stage.last and work.training)
        for collective in ("reduce_scatter", "all_gather") if layout.sequence else ("all_reduce",):
            yield Exchange("tensor", collective, share.hidden_bytes, group), sums
        if stage.last and not work.training:
            yield Exchange("tensor", "all_gather", share.logit_rows * model.vocab * VALUE, group), 1
    if stage.routed and layout.expert > layout.tensor:  # inside a tensor group, every GPU has every token already
        nbytes = -(-share.hidden_bytes * model.top_k // layout.tensor)
        yield Exchange("expert", "all_to_all", nbytes, Group(layout.expert)), 2 * stage.routed * work.passes
    if sends := (not stage.last) + (work.training and stage.position > 0):
        # Each of two ranks that gather sends half the buffer.
        yield Exchange("pipeline", "all_gather", 2 * math.ceil(share.own_hidden_bytes), None), sends


def _gradient_exchanges(share: Share, stage: Stage) -> Iterator[tuple[Exchange, int]]:
    layout, (dense, experts, tables) = share.layout, share.weights(stage)
    held = {Group(layout.data, layout.tensor): math.ceil(dense + tables)}
    copies = Group(share.expert_copies, layout.expert_shards)
    held[copies] = held.get(copies, 0) + math.ceil(experts)
    for group, weights in held.items():
        if weights and group.gpus > 1 and share.work.shard_optimizer:
            yield Exchange("data", "reduce_scatter", weights * GRADIENT, group), 1
            yield Exchange("data", "all_gather", weights * VALUE, group), 1
        elif weights and group.gpus > 1:
            yield Exchange("data", "all_reduce", weights * GRADIENT, group), 1


class _Part(NamedTuple):
    microseconds: float
    computing: float
    exchanges: list[tuple[Exchange, int]]


class Estimator:
    """One model and workload on one cluster. It keeps what layouts have in common, since a ranking tries hundreds."""

    def __init__(self, model: Decoder, work: Workload, cluster: Cluster, library: str = "nccl") -> None:
        self.model, self.work, self.cluster, self.library = model, work, cluster, library
        self.room = USABLE_MEMORY * cluster.system.gpu.memory_gb * GIB
        self.flops = useful_flops(model, work)
        self.site = functools.cache(cluster.site)
        self._stages = functools.cache(functools.partial(stages, model))
        self._costs = functools.cache(self._find_costs)
        self._time = functools.cache(self._find_time)

    def _choice(self, exchange: Exchange, ring_only: bool) -> tuple[str, str | None]:
        """The library, and the algorithm if it is fixed. There is no ring for an all-to-all, nor a send of ours."""
        if exchange.group is None or (ring_only and exchange.collective != "all_to_all"):
            return "nccl", "ring"
        return "nccl" if ring_only else self.library, None

    def _find_costs(self, collective: str, group: Group | None, library: str, algorithm: str | None) -> list[Cost]:
        job = job_for(collective, *self.site(group), None)
        library = library_for(job, library)
        return list(candidates(job, library, options(job, library), [algorithm] if algorithm else None).values())

    def _find_time(self, exchange: Exchange, ring_only: bool) -> float:
        """As `explain` has it, without the cost of the explanation."""
        costs = self._costs(exchange.collective, exchange.group, *self._choice(exchange, ring_only))
        return float(min(cost.microseconds(exchange.nbytes) for cost in costs))

    def explain(self, exchange: Exchange, *, ring_only: bool = False) -> Prediction:
        library, algorithm = self._choice(exchange, ring_only)
        where = self.site(exchange.group)._asdict()
        return predict(exchange.collective, exchange.nbytes, **where, library=library, algorithm=algorithm)

    def _part(self, computing: float, exchanges: Iterator[tuple[Exchange, int]], ring_only: bool) -> _Part:
        listed = list(exchanges)
        return _Part(computing + sum(count * self._time(each, ring_only) for each, count in listed), computing, listed)

    def _share(self, layout: Layout, work: Workload | None = None) -> tuple[Share, Memory]:
        """Left to choose, it takes one sequence at a time where only that fits."""
        work = work or self.work
        share = Share(self.model, work, layout, self.cluster.system.gpu)
        memory = max(map(share.memory, self._stages(layout.pipeline)), key=sum)
        free = not work.micro_batch and work.phase != "decode"
        if free and sum(memory) > self.room > sum(memory) - memory.activations:
            return self._share(layout, replace(work, micro_batch=1))
        return share, memory

    def _floor(self, share: Share) -> float:
        """No more than the step's time, from one kind of stage: every micro-batch goes through each of its copies."""
        stage = max(self._stages(share.layout.pipeline), key=attrgetter("copies", "routed"))
        part = self._part(share.compute(stage), _micro_batch_exchanges(share, stage), False)
        batches = share.micro_batches
        visits = max(stage.copies, batches) if self.work.phase == "decode" else stage.copies + batches - 1
        return part.microseconds * visits * (1 - _ROUNDING)

    def _fastest(self, fitting: list[tuple[Share, Memory]], top: int) -> list[Step]:
        """Most layouts are ruled out by their floors. Those that tie stay in order."""
        best: list[tuple[float, int, Step]] = []
        for floor, at in sorted((self._floor(share), at) for at, (share, _) in enumerate(fitting)):
            if len(best) >= top and floor > best[top - 1][0]:
                break
            step = self._step(*fitting[at])
            bisect.insort(best, (step.microseconds, at, step))
        return [step for *_, step in best[:top]]

    def _step(self, share: Share, memory: Memory, ring_only: bool = False) -> Step:
        kinds, batches = self._stages(share.layout.pipeline), share.micro_batches
        parts = [self._part(share.compute(stage), _micro_batch_exchanges(share, stage), ring_only) for stage in kinds]
        path = [(part, stage.copies) for part, stage in zip(parts, kinds, strict=True)]
        slowest, through = max(parts, key=_LENGTH), sum(part.microseconds * visits for part, visits in path)
        if self.work.phase != "decode":  # the pipeline fills and drains
            path.append((slowest, batches - 1))
        elif batches * slowest.microseconds > through:  # it stays full from one token to the next
            path = [(slowest, batches)]
        busy = batches * through / share.layout.pipeline / sum(part.microseconds * visits for part, visits in path)
        if self.work.training:
            updates = [self._part(share.update(stage), _gradient_exchanges(share, stage), ring_only) for stage in kinds]
            path.append((max(updates, key=_LENGTH), 1))
        exchanges: Counter[Exchange] = Counter()
        for part, visits in path:
            for exchange, count in part.exchanges:
                exchanges[exchange] += count * visits
        computing = sum(part.computing * visits for part, visits in path)
        communicating = sum(count * self._time(exchange, ring_only) for exchange, count in exchanges.items())
        return Step(
            share.layout, share.micro_batch, batches, memory, computing, communicating, max(0, 1 - busy), exchanges
        )

    def _shortage(self, memory: Memory) -> str:
        return f"needs {sum(memory) / GIB:,.1f} GiB on a GPU ({memory}), and {self.room / GIB:,.1f} are usable"

    def step(self, layout: Layout, *, ring_only: bool = False) -> Step:
        if layout.gpus != self.cluster.gpus:
            raise ValueError(f"{layout} takes {layout.gpus:,} GPUs, not {self.cluster.gpus:,}")
        if why := layouts.why_impossible(self.model, layout, self.work.batch):
            raise ValueError(why)
        share, memory = self._share(layout)
        if sum(memory) > self.room:
            raise ValueError(f"{layout} does not fit in memory: it {self._shortage(memory)}")
        return self._step(share, memory, ring_only)

    def mfu(self, step: Step) -> float:
        return self.flops / (step.microseconds * self.cluster.gpus * self.cluster.system.gpu.tflops * 1e6)

    def rank(self, top: int) -> Ranking:
        model, gpus, batch = self.model, self.cluster.gpus, self.work.batch
        shares = [self._share(layout) for layout in layouts.possible(model, gpus, batch)]
        if not shares:
            raise ValueError(
                f"no layout uses {gpus:,} GPUs: tp must divide the model's {model.heads} heads and suit its KV heads "
                f"and MLP, pp is at most its {len(model.layers)} layers, and dp at most the batch of {batch:,}"
            )
        fitting = [(share, memory) for share, memory in shares if sum(memory) <= self.room]
        if not fitting:
            share, memory = min(shares, key=lambda pair: sum(pair[1]))
            raise ValueError(f"no layout fits in memory: the smallest, {share.layout}, {self._shortage(memory)}")
        return Ranking(self._fastest(fitting, top), len(fitting), len(shares) - len(fitting))
