"""What each algorithm costs: a latency, a time for each byte, and a pipeline that has to fill.

Sizes and constants may be arrays that broadcast, which is how a fit tries all its steps at once.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from warploom.planner.systems import PROTOCOLS, Placement, System

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all")
LIBRARIES = ("nccl", "warploom")
MOST_WARPLOOM_RANKS = 8
_MAIL = 2**23  # bytes of the default workspace that one piece of a one-shot fills, from all the senders
_SMALLEST_SLICE = 16
_PEERS_AT_ONCE = 32  # assumed: one for each of NCCL's channels
_PER_MICROSECOND = 1e3  # bytes, at 1 GB/s


class Cost(NamedTuple):
    latency: Any
    per_byte: Any
    fill: Any = 0.0  # chunks of the best size make a pipeline take sqrt(fill * transfer) longer than its transfer
    piece_gap: Any = 0.0  # the wait between one-shot's pieces,
    piece: int = _MAIL  # and their size
    hidden: Any = 0.0  # latency that passes while data moves, so that the longer of the two counts
    skipped: Any = 0.0  # latency that is saved if all slices are empty,
    full: int = 1  # and the size that leaves none empty

    def terms(self, nbytes: Any) -> tuple[Any, Any]:
        """The latency term and the bandwidth term."""
        transfer = self.per_byte * nbytes
        gaps = self.piece_gap * ((nbytes - 1) // self.piece)
        exposed = (self.hidden**4 + transfer**4) ** 0.25 - transfer  # the larger, with its corner rounded
        saved = self.skipped * (1 - nbytes / self.full) * (nbytes < self.full)
        return self.latency - saved + gaps + exposed + (self.fill * transfer) ** 0.5, transfer

    def microseconds(self, nbytes: Any) -> Any:
        latency, transfer = self.terms(nbytes)
        return latency + transfer


@dataclass(frozen=True)
class Job:
    collective: str
    system: System
    ranks: Placement

    @property
    def passes(self) -> int:
        """An all-reduce is a reduce-scatter and then an all-gather."""
        return 2 if self.collective == "all_reduce" else 1

    @property
    def bus_factor(self) -> float:
        return bus_factor(self.collective, self.ranks.gpus)


def bus_factor(collective: str, gpus: int) -> float:
    """nccl-tests' ratio of bus to algorithm bandwidth: the bytes that a ring's link carries for each of the buffer."""
    return (2 if collective == "all_reduce" else 1) * (gpus - 1) / gpus


def _is_set(constant: Any) -> bool:
    """Zero turns some constants off. A fit never varies those, so an array is on."""
    return isinstance(constant, np.ndarray) or constant > 0


def _of(part: Any, protocol: str, constant: str) -> Any:
    return 1.0 if (protocol, constant) == ("simple", "efficiency") else getattr(part, f"{protocol}_{constant}")


def _inside(job: Job, protocol: str, traffic: Any) -> Any:
    """The time for each byte of the buffer, if a GPU's link carries `traffic` times the buffer."""
    domain, peers = job.system.domain, job.ranks.per_domain - 1
    if not peers:
        return 0.0
    if domain.fabric == "nvlink":  # with no switch, the links to idle GPUs are idle too
        traffic = traffic * (domain.gpus_per_node * domain.nodes - 1) / peers
    return traffic / (domain.bandwidth * _of(domain, protocol, "efficiency") * _PER_MICROSECOND)


def _between(job: Job, protocol: str, traffic: float) -> Any:
    """The same for what leaves a domain, which all its GPUs share."""
    if job.ranks.domains == 1:
        return 0.0
    network = job.system.network
    bandwidth = network.bandwidth * (job.ranks.gpus // job.ranks.domains)
    if _is_set(network.domain_bandwidth):
        bandwidth = np.minimum(bandwidth, network.domain_bandwidth)
    return traffic / (bandwidth * _of(network, protocol, "efficiency") * _PER_MICROSECOND)


def _path(job: Job, protocol: str, hops: float, crossings: float, inside: Any, between: Any) -> Cost:
    """A pipeline of so many hops inside domains and crossings of the network, at the pace of the slower."""
    domain, network = job.system.domain, job.system.network
    latency = _of(domain, protocol, "base") + hops * _of(domain, protocol, "hop")
    fill = _of(domain, protocol, "fill")
    if crossings:
        latency = latency + network.entry + crossings * _of(network, protocol, "hop")
        fill = fill + crossings * _of(network, protocol, "fill")
    return Cost(latency, np.maximum(inside, between), fill)


def _ring(job: Job, protocol: str) -> Cost:
    domain, network, gpus, domains = job.system.domain, job.system.network, job.ranks.gpus, job.ranks.domains
    hops, crossings = job.passes * (gpus - domains), job.passes * (domains - 1)
    inside = _inside(job, protocol, job.bus_factor + domain.ring_drain / gpus)
    if domains == 1:
        skipped = hops * _of(domain, protocol, "hop") * domain.ring_skip
        return _path(job, protocol, hops, 0, inside, 0.0)._replace(skipped=skipped, full=_SMALLEST_SLICE * gpus)
    # Every link of a ring is busy from the start, so there is no pipeline to fill across the network.
    hop = np.maximum(_of(domain, protocol, "hop"), _of(network, protocol, "step"))
    near = _path(job, protocol, 0, 0, inside, _between(job, protocol, job.bus_factor))
    around = hops * hop + crossings * _of(network, protocol, "hop")
    return near._replace(latency=near.latency + network.entry, hidden=around)


def _tree_crossings(job: Job, protocol: str) -> tuple[float, Any]:
    """Each of two trees takes half the buffer up and down, and a domain is a leaf in one of them."""
    domains = job.ranks.domains
    traffic = min(domains, 4) / 2
    return 2 * math.log2(domains), _between(job, protocol, traffic) / job.system.network.tree_efficiency


def _tree(job: Job, protocol: str) -> Cost:
    chain = job.ranks.per_domain - 1
    crossings, between = _tree_crossings(job, protocol)
    inside = _inside(job, protocol, min(job.ranks.gpus - 1, 2)) / job.system.domain.tree_efficiency
    return _path(job, protocol, 2 * chain, crossings, inside, between)


def _halving_doubling(job: Job, protocol: str) -> Cost:
    """Nearest partners first, so that only a domain's sum leaves it. The rounds do not overlap."""
    near, far = job.ranks.per_domain, job.ranks.domains

    def rounds(count: int) -> tuple[int, float]:
        whole = 1 << (count.bit_length() - 1)
        spare = count > whole  # ranks past a power of two hand a partner their whole buffer
        return job.passes * (whole.bit_length() - 1 + spare), job.passes * ((whole - 1) / whole + spare)

    (hops, near_traffic), (crossings, far_traffic) = rounds(near), rounds(far)
    per_byte = _inside(job, protocol, near_traffic) + _between(job, protocol, far_traffic)
    return _path(job, protocol, hops, crossings, per_byte, 0.0)


def _switched(job: Job) -> Any:
    """A GPU sends the switch the whole buffer to add up, and then its own slice of the sum to hand out."""
    domain, ranks = job.system.domain, job.ranks
    traffic = 1 + (job.passes - 1) / ranks.per_domain
    slowdown = 1 + domain.nvls_slowdown * (ranks.nodes / ranks.domains - 1)
    return traffic * slowdown / (domain.nvls_bandwidth * _PER_MICROSECOND)


def _nvls(job: Job, protocol: str) -> Cost:
    return Cost(job.system.domain.nvls_base, _switched(job), job.system.domain.nvls_fill)


def _nvls_tree(job: Job, protocol: str) -> Cost:
    near, network = _nvls(job, protocol), job.system.network
    crossings, between = _tree_crossings(job, protocol)
    latency = near.latency + network.entry + crossings * network.simple_hop
    return Cost(
        latency,
        np.maximum(near.per_byte / network.nvls_efficiency, between),
        near.fill + crossings * network.simple_fill,
    )


def _send_receive(job: Job, protocol: str) -> Cost:
    """NCCL's all-to-all. Nothing is added up on the way, so all that is for other domains crosses the network."""
    gpus, near = job.ranks.gpus, job.ranks.per_domain
    sharing = gpus if job.system.domain.fabric == "pcie" else near  # a GPU has no other way to its NIC
    inside = _inside(job, protocol, (sharing - 1) / gpus)
    between = _between(job, protocol, near * (gpus - near) / gpus)
    return _path(job, protocol, 1, math.ceil((gpus - near) / _PEERS_AT_ONCE), inside, between)


def _linked(job: Job, traffic: float) -> Any:
    return _inside(job, "simple", traffic) / job.system.warploom.efficiency


def _ours(job: Job, linked: Any, *, local: float, hops: int, barriers: int) -> Cost:
    """`linked` is the time for a byte on the links. Before or after, `local` times the buffer goes through memory."""
    kernels, memory = job.system.warploom, job.system.gpu.memory_bandwidth * _PER_MICROSECOND
    latency = kernels.base + hops * kernels.hop + barriers * kernels.barrier
    return Cost(latency, linked + local / memory)


def _one_shot(job: Job, protocol: None) -> Cost:
    """Once it has sent a piece, a rank reads and vacates each sender's mailbox, and writes the sum."""
    gpus = job.ranks.gpus
    cost = _ours(job, _linked(job, gpus - 1), local=2 * gpus + 1, hops=1, barriers=0)
    return cost._replace(piece_gap=job.system.warploom.barrier, piece=_MAIL // gpus)


def _staged(job: Job) -> float:
    """An ordinary tensor is copied to where peers can reach it, and an all-reduce's sum is copied back."""
    return 2 * job.passes / (job.ranks.gpus if job.collective == "all_gather" else 1)


def _pull(job: Job, protocol: None) -> Cost:
    """Two-shot, and the other collectives: a read, which is there and back, between two barriers."""
    return _ours(job, _linked(job, job.bus_factor), local=_staged(job), hops=2, barriers=2)


def _our_ring(job: Job, protocol: None) -> Cost:
    """A step's data lands before its flag is sent. Partial sums travel in fp32, which doubles the first pass."""
    steps = 2 * (job.ranks.gpus - 1)
    return _ours(job, _linked(job, 1.5 * job.bus_factor), local=0, hops=steps, barriers=steps + 2)


def _our_nvls(job: Job, protocol: None) -> Cost:
    """As two-shot, with one more fence for the multicast address."""
    return _ours(job, _switched(job) / job.system.warploom.switch_efficiency, local=_staged(job), hops=2, barriers=3)


class Algorithm(NamedTuple):
    cost: Callable[[Job, Any], Cost]
    collectives: tuple[str, ...]
    protocols: tuple[str | None, ...] = (None,)
    implemented: bool = True  # or only there to compare with


_SUMS, _RINGS, _SIMPLE = COLLECTIVES[:1], COLLECTIVES[:3], PROTOCOLS[2:]
ALGORITHMS = {
    "nccl": {
        "ring": Algorithm(_ring, _RINGS, PROTOCOLS),
        "tree": Algorithm(_tree, _SUMS, PROTOCOLS),
        "nvls": Algorithm(_nvls, _RINGS, _SIMPLE),
        "nvls_tree": Algorithm(_nvls_tree, _SUMS, _SIMPLE),
        "halving_doubling": Algorithm(_halving_doubling, _RINGS, PROTOCOLS, implemented=False),
        "direct": Algorithm(_send_receive, COLLECTIVES[3:], ("ll", "simple")),
    },
    "warploom": {
        "one_shot": Algorithm(_one_shot, _SUMS),
        "two_shot": Algorithm(_pull, _SUMS),
        "ring": Algorithm(_our_ring, _SUMS),
        "nvls": Algorithm(_our_nvls, _SUMS),
        "direct": Algorithm(_pull, COLLECTIVES[1:]),
    },
}


def why_not(job: Job, algorithm: str, protocol: str | None) -> str | None:
    """Why this cannot run on these ranks, if it cannot."""
    domain, ranks = job.system.domain, job.ranks
    if protocol == "ll128" and domain.fabric == "pcie":
        return "LL128 needs NVLink"
    if algorithm.startswith("nvls"):
        if domain.fabric != "nvswitch" or not _is_set(domain.nvls_bandwidth):
            return f"{job.system.name} has no NVSwitch that can add"
        if ranks.per_domain == 1:
            return "it needs two GPUs or more in a domain"
        if algorithm == "nvls" and ranks.domains > 1:
            return f"it works inside one NVSwitch domain, and these GPUs span {ranks.domains}"
        if algorithm == "nvls_tree" and ranks.domains == 1:
            return "it joins several NVSwitch domains, and these GPUs are in one"
    return None


class Option(NamedTuple):
    algorithm: str
    protocol: str | None
    cost: Cost | None
    why_not: str | None


def options(job: Job, library: str) -> list[Option]:
    """Every algorithm and protocol that is modelled for the job's collective, with its cost or why it cannot run."""
    found = []
    for name, algorithm in ALGORITHMS[library].items():
        for protocol in algorithm.protocols if job.collective in algorithm.collectives else ():
            why = why_not(job, name, protocol)
            found.append(Option(name, protocol, None if why else algorithm.cost(job, protocol), why))
    return found
