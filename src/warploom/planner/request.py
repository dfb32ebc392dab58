"""Checks what a caller asks of the model."""

import os
from collections.abc import Collection, Iterable
from dataclasses import replace
from numbers import Integral

from warploom.planner.model import ALGORITHMS, COLLECTIVES, LIBRARIES, MOST_WARPLOOM_RANKS, Cost, Job, Option
from warploom.planner.systemfile import load_network, load_system
from warploom.planner.systems import Network, System, place

MOST_GPUS = 10**7
SystemLike = str | os.PathLike[str] | System


def one_of(argument: str, value: object, choices: Collection[str]) -> str:
    """The choice that `value` spells, in any case and with or without dashes."""
    spelled = str(value).strip().lower().replace("-", "").replace("_", "")
    for choice in choices:
        if choice.replace("_", "") == spelled:
            return choice
    raise ValueError(f"{argument} must be one of {', '.join(choices)}, not {value!r}")


def _count(argument: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= value <= MOST_GPUS:
        raise ValueError(f"{argument} must be a whole number from 1 to {MOST_GPUS:,}, not {value!r}")
    return int(value)


def job_for(collective: str, system: SystemLike, gpus: int, nodes: int | None, network: str | Network | None) -> Job:
    collective, system = one_of("collective", collective, COLLECTIVES), load_system(system)
    if network is not None:
        system = replace(system, network=load_network(network))
    ranks = place(system.domain, _count("gpus", gpus), None if nodes is None else _count("nodes", nodes))
    return Job(collective, system, ranks)


def library_for(job: Job, library: str) -> str:
    """The library that does the work: a Communicator hands NCCL what its own kernels cannot reach."""
    library = one_of("library", library, LIBRARIES)
    return library if job.ranks.nodes == 1 and job.ranks.gpus <= MOST_WARPLOOM_RANKS else "nccl"


def candidates(
    job: Job, library: str, modelled: list[Option], algorithms: Iterable[str] | None, protocol: str | None = None
) -> dict[tuple[str, str | None], Cost]:
    """What may be chosen: of the algorithms named, or else of all that the library has."""
    known = {option.algorithm: ALGORITHMS[library][option.algorithm] for option in modelled}
    where = f"{library}'s {job.collective}"
    if algorithms is None:
        names = [name for name, algorithm in known.items() if algorithm.implemented]
    else:
        names = [one_of(f"the algorithm of {where}", name, known) for name in algorithms]
    wanted = [option for option in modelled if option.algorithm in names]
    if not wanted:
        raise ValueError("algorithms is empty")
    if protocol is not None:
        protocols = dict.fromkeys(option.protocol for option in wanted if option.protocol)
        if not protocols:
            raise ValueError(f"protocol is {protocol!r}, but only NCCL has protocols")
        protocol = one_of(f"the protocol of {' or '.join(names)}", protocol, protocols)
        wanted = [option for option in wanted if option.protocol == protocol]
    costs = {(option.algorithm, option.protocol): option.cost for option in wanted if option.cost}
    if not costs:
        raise ValueError(f"{wanted[0].algorithm} cannot run: {wanted[0].why_not}")
    return costs
