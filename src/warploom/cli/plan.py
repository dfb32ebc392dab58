"""`warploom plan`."""

import argparse
import os
import shlex
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from warploom.bench import refusing
from warploom.cli import plan_collective, plan_model
from warploom.cli.options import check_outputs, positive
from warploom.cli.output import Outcome
from warploom.planner import tuner
from warploom.planner.layouts import Cluster
from warploom.planner.model import COLLECTIVES, LIBRARIES
from warploom.planner.presets import NETWORKS, SYSTEMS
from warploom.planner.request import job_for, one_of
from warploom.planner.systemfile import load_system
from warploom.planner.units import counted
from warploom.runtime.files import replacing, write_file

_NO_PAT = (
    "With one GPU a node, NCCL also has PAT for all-gather and reduce-scatter, which is not modelled. "
    "To keep it, delete the table's allgather and reducescatter rows for {} ranks."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "subject",
        nargs="?",
        metavar="COLLECTIVE|MODEL",
        help=f"one of {', '.join(COLLECTIVES)} (default: the first); or a config.json, its folder or a Hub name",
    )
    add("--system", default="h100-sxm", help=f"a TOML file, or one of {', '.join(SYSTEMS)} (default: h100-sxm)")
    add("--network", help=f"in place of the system's own: one of {', '.join(NETWORKS)}")
    add("--gpus", type=positive, help="in all (default: what the layout takes, or else full nodes)")
    add("--nodes", type=positive, help="default: as few as hold the GPUs, or else one")
    add("--library", type=str.lower, choices=LIBRARIES, default="nccl", help="whose collectives (default: nccl)")
    add("--tuner", type=Path, metavar="FILE", help="write the choices as an NCCL tuner table")
    add("--plugin", type=Path, metavar="FILE", help="build the NCCL plugin that reads such a table, with $CC or cc")
    parser.set_defaults(
        for_collective=plan_collective.add_arguments(parser.add_argument_group("for a collective")),
        for_model=plan_model.add_arguments(parser.add_argument_group("for a model")),
    )


def _given(arguments: argparse.Namespace, actions: Iterable[argparse.Action]) -> str | None:
    return next((each.option_strings[0] for each in actions if getattr(arguments, each.dest) != each.default), None)


def _collective(arguments: argparse.Namespace) -> str | None:
    """None if the subject is a model."""
    try:
        collective = one_of("the collective", arguments.subject or COLLECTIVES[0], COLLECTIVES)
    except ValueError as error:
        if option := _given(arguments, arguments.for_collective):
            raise ValueError(f"{option} is for a collective, not a model: {error}") from error
        return None
    if option := _given(arguments, arguments.for_model):
        raise ValueError(f"{option} is for a model: name its config.json, folder or Hugging Face name")
    return collective


def _cluster(arguments: argparse.Namespace, wanted: int | None) -> Cluster:
    system = load_system(arguments.system)
    gpus = arguments.gpus or wanted or (arguments.nodes or 1) * system.domain.gpus_per_node
    job = job_for(COLLECTIVES[0], system, gpus, arguments.nodes, arguments.network)
    return Cluster(job.system, job.ranks.gpus, job.ranks.nodes)


def _check_files(arguments: argparse.Namespace) -> None:
    check_outputs(arguments.tuner, arguments.plugin, chart=arguments.chart)
    paths = [path for path in (arguments.tuner, arguments.plugin, arguments.chart) if path]
    inputs = [Path(name) for name in (arguments.subject, arguments.system) if name]
    kept = {each.resolve() for name in inputs for each in (name, name / "config.json") if os.path.isfile(each)}
    for path in paths:
        if path.resolve() in kept:
            raise ValueError(f"cannot write {path}: that would overwrite a file that this command reads")
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("--tuner, --plugin and --chart each need a file of their own")


def _export(arguments: argparse.Namespace, sites: list[Cluster], outcome: Outcome) -> Outcome:
    if arguments.tuner and not sites:
        raise ValueError("--tuner has nothing to write: these GPUs run no collective that NCCL lets a tuner choose for")
    variables = {}
    if arguments.plugin:
        with replacing(arguments.plugin) as draft:  # a job that has an earlier build loaded keeps it
            tuner.build_plugin(draft)
        variables["NCCL_TUNER_PLUGIN"] = str(arguments.plugin.resolve())
    if arguments.tuner:
        write_file(arguments.tuner, tuner.table(sites))
        variables["NCCL_TUNER_CONFIG_FILE"] = str(arguments.tuner.resolve())
    shapes = list(tuner.communicators(sites)) if arguments.tuner else []
    notes = [_NO_PAT.format(ranks) for nodes, ranks in shapes if nodes == ranks > 2]
    lines = [""] if outcome.parts else []
    lines += [f"The table covers {ranks:,} ranks on {counted(nodes, 'node')}." for nodes, ranks in shapes]
    lines += [*notes, "Set on every rank:", *(f"export {key}={shlex.quote(value)}" for key, value in variables.items())]
    covered = [{"nodes": nodes, "ranks": ranks} for nodes, ranks in shapes]
    data = {"tuner": {"environment": variables, "communicators": covered, "notes": notes}}
    return replace(outcome, data=outcome.data | data, parts=[*outcome.parts, *lines])


@refusing(ValueError)  # the planner's word for a request that cannot be met
def run(arguments: argparse.Namespace) -> Outcome:
    _check_files(arguments)
    exporting = arguments.tuner or arguments.plugin
    if collective := _collective(arguments):
        cluster = _cluster(arguments, None)
        asked = arguments.subject or not exporting or _given(arguments, arguments.for_collective)
        outcome = plan_collective.answer(collective, cluster, arguments) if asked else Outcome({}, [])
        sites = [cluster] if cluster.gpus > 1 else []
    else:
        outcome, sites = plan_model.answer(_cluster(arguments, plan_model.gpus_taken(arguments)), arguments)
    return _export(arguments, sites, outcome) if exporting else outcome
