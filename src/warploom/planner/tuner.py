"""The model's choices as a table for NCCL, and the plugin that applies it."""

import os
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from warploom.planner.layouts import Cluster
from warploom.planner.prediction import crossovers
from warploom.planner.systems import place

VERSION = 1  # tuner.c refuses any other
SOURCE = Path(__file__).with_name("tuner.c")
_NO_BOUND = 2**64 - 1
# NCCL has only a ring for the last two. They are not modelled, and cross as many links as an all-gather does.
_MODELLED_AS = {
    "allreduce": ("all_reduce", None),
    "reducescatter": ("reduce_scatter", None),
    "allgather": ("all_gather", None),
    "broadcast": ("all_gather", ["ring"]),
    "reduce": ("all_gather", ["ring"]),
}


def communicators(sites: Iterable[Cluster]) -> dict[tuple[int, int], Cluster]:
    """By nodes and ranks, which is all that NCCL tells a plugin. To NCCL, an NVLink domain is one node."""
    return {(place(site.system.domain, site.gpus, site.nodes).domains, site.gpus): site for site in sites}


def _rows(site: Cluster, nodes: int, ranks: int) -> Iterator[str]:
    for name, (collective, algorithms) in _MODELLED_AS.items():
        ranges, smallest = crossovers(collective, **site._asdict(), algorithms=algorithms), 0
        for choice in ranges:
            largest = _NO_BOUND if choice is ranges[-1] else choice.largest_bytes
            # 0 channels leaves their number to NCCL.
            yield f"{name},{smallest},{largest},{choice.algorithm},{choice.protocol},0,{nodes},{ranks},-1,-1"
            smallest = largest + 1


def table(sites: Iterable[Cluster]) -> str:
    lines = [
        f"# warploom-tuner version {VERSION}",
        "# collective,min bytes,max bytes,algorithm,protocol,channels,nodes,ranks,grouped operations,registered",
    ]
    for (nodes, ranks), site in communicators(sites).items():
        # Escaped, so that a name cannot start a row.
        lines += [f"# {ranks} GPUs of {site.system.name!a:.60}, network {site.system.network.name!a:.60}"]
        lines += _rows(site, nodes, ranks)
    return "\n".join(lines) + "\n"


def build_plugin(path: Path) -> None:
    """With $CC, or else cc."""
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    command = [*compiler, "-std=c11", "-O2", "-shared", "-fPIC", "-o", str(path), str(SOURCE)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise ValueError(
            f"cannot run the C compiler {compiler[0]} ({error.strerror}): install one, or set CC"
        ) from error
    if done.returncode or not path.exists() or not path.stat().st_size:
        raise ValueError(f"{compiler[0]} could not build the plugin: {' '.join(done.stderr.split())[:400]}")
