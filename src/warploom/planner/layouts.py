"""Ways to spread a model over GPUs, and where their groups of ranks land in a cluster."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from warploom.planner.decoder import Decoder
from warploom.planner.systems import System, place
from warploom.planner.units import counted


class Layout(NamedTuple):
    """Ranks count through `tensor` first, then `data`, then `pipeline`, as in Megatron."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    expert: int = 1  # neighbouring GPUs that share out whole experts; at 1, experts are cut like any MLP
    sequence: bool = False  # between a layer's halves, each GPU of a tensor group holds only its share of the tokens

    @property
    def gpus(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def expert_shards(self) -> int:
        return max(self.expert, self.tensor)

    def __str__(self) -> str:
        extras = " sp" * self.sequence + f" ep {self.expert}" * (self.expert > 1)
        return f"tp {self.tensor} pp {self.pipeline} dp {self.data}{extras}"


def why_impossible(model: Decoder, layout: Layout, batch: int) -> str | None:
    tensor, pipeline, data, expert, sequence = layout
    if model.heads % tensor:
        return f"tp {tensor} does not divide the model's {model.heads} attention heads"
    if not model.latent and model.kv_heads % tensor and tensor % model.kv_heads:
        return f"tp {tensor} neither divides the model's {model.kv_heads} KV heads nor is a multiple of them"
    for width in (model.ffn, model.shared_ffn, model.expert_ffn * (expert == 1)):
        if width % tensor:
            return f"tp {tensor} does not divide the model's MLP width of {width}"
    if sequence and tensor == 1:
        return "sequence parallelism splits tokens over a tensor-parallel group, so it needs tp 2 or more"
    if pipeline > len(model.layers):
        return f"pp {pipeline} is more stages than the model's {len(model.layers)} layers"
    if data > batch:
        return f"dp {data} is more replicas than the batch's {batch} sequences"
    if expert > 1 and not model.experts:
        return f"ep {expert} needs a mixture of experts, and this model is dense"
    if model.experts % expert:
        return f"ep {expert} does not divide the model's {model.experts} experts"
    if expert > 1 and (expert % tensor or tensor * data % expert):
        return f"ep {expert} must be a multiple of tp ({tensor}) and divide tp x dp ({tensor * data})"
    return None


def _common_divisors(*numbers: int) -> list[int]:
    common = math.gcd(*numbers)
    small = [each for each in range(1, math.isqrt(common) + 1) if common % each == 0]
    return sorted({*small, *(common // each for each in small)})


def possible(model: Decoder, gpus: int, batch: int) -> Iterator[Layout]:
    """Every layout that uses all the GPUs, whether or not it fits in their memory."""
    for tensor in _common_divisors(gpus, model.heads):
        for pipeline in _common_divisors(gpus // tensor):
            if pipeline > len(model.layers):
                break
            for expert in _common_divisors(gpus // pipeline, model.experts or 1):
                for sequence in (False, True):
                    layout = Layout(tensor, pipeline, gpus // tensor // pipeline, expert, sequence)
                    if not why_impossible(model, layout, batch):
                        yield layout


class Group(NamedTuple):
    """Every `stride`-th GPU of a block of neighbours. All such groups of all blocks work at the same time."""

    gpus: int
    stride: int = 1


class Cluster(NamedTuple):
    """GPUs on nodes, as `predict` takes them: all that a job has, or one group's."""

    system: System
    gpus: int
    nodes: int

    def __str__(self) -> str:
        network = f" over {self.system.network.name}" * (self.nodes > self.system.domain.nodes)
        return f"{counted(self.gpus, 'GPU')} of {self.system.name}, in {counted(self.nodes, 'node')}{network}"

    def _span(self, group: Group, unit: int) -> int:
        """How many runs of `unit` GPUs the worst-placed group touches."""
        block = group.gpus * group.stride
        blocks = min(self.gpus // block, unit // math.gcd(block, unit))  # later ones lie as earlier ones do
        start = max((min(index * block % unit + group.stride, unit) - 1 for index in range(blocks)), default=0)
        return min(group.gpus, (start + block - group.stride) // unit + 1)

    def _site(self, gpus: int, nodes: int, domains: int) -> "Cluster":
        """The system as one group sees it: with its own nodes of a domain, and its share of a domain's network."""
        system, whole = self.system, place(self.system.domain, self.gpus, self.nodes)
        if system.domain.nodes > 1:
            system = replace(system, domain=replace(system.domain, nodes=-(-nodes // domains)))
        if limit := system.network.domain_bandwidth:
            share = min(1, gpus / domains / whole.per_domain)
            system = replace(system, network=replace(system.network, domain_bandwidth=limit * share))
        return Cluster(system, gpus, nodes)

    def site(self, group: Group | None) -> "Cluster":
        """The worst-placed group of its kind, which sets the pace. None is the slowest link between two stages."""
        if group is None:
            return self._site(2, min(self.nodes, 2), 1 + (self.nodes > self.system.domain.nodes))
        if group.gpus == self.gpus:
            return self
        per_node = -(-self.gpus // self.nodes)
        return self._site(group.gpus, *(self._span(group, per_node * n) for n in (1, self.system.domain.nodes)))
