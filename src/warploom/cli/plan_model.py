"""`warploom plan` for a model: one layout's step, or a ranking of layouts."""

import argparse
from typing import Any

from warploom.cli.options import positive
from warploom.cli.output import Outcome, Part, method, table
from warploom.planner import decoder
from warploom.planner.layouts import Cluster, Layout
from warploom.planner.steps import Estimator, Exchange, Ranking, Step
from warploom.planner.units import counted, duration, format_size
from warploom.planner.work import ATTENTION_RATE, GEMM_RATE, GIB, MEMORY_RATE, PHASES, Workload

_SEQUENCES_A_GPU = {"decode": 8, "prefill": 1, "train": 1}
_LENGTH, _SHOWN, _MOST_TOKENS = 2048, 10, 10**11
_UNMEASURED = (
    f"No measurement backs the step time or MFU. They assume {GEMM_RATE:.0%} of peak FLOP/s in GEMMs, "
    f"{ATTENTION_RATE:.0%} in attention, {MEMORY_RATE:.0%} of memory bandwidth, and no overlap with communication."
)
_ALL_TO_ALL = "No measurement backs the all-to-all times, and tokens are taken to spread evenly over the experts."


def add_arguments(group: argparse._ArgumentGroup) -> list[argparse.Action]:
    add = group.add_argument
    return [
        add("--phase", type=str.lower, choices=PHASES, help="the kind of step (default: decode)"),
        add(
            "--batch", type=positive, help="sequences over all replicas (default: 8 a GPU to decode, otherwise 1 a GPU)"
        ),
        add("--length", type=positive, help=f"tokens in each (default: {_LENGTH}, or the model's limit if less)"),
        add("--tp", type=positive, help="tensor-parallel GPUs; with no part of a layout given, layouts are ranked"),
        add("--sp", action="store_true", help="sequence parallelism, over the tensor-parallel GPUs"),
        add("--pp", type=positive, help="pipeline stages"),
        add("--dp", type=positive, help="data-parallel replicas (default: as many as --gpus allows)"),
        add("--ep", type=positive, help="GPUs that share out whole experts: a multiple of tp that divides tp x dp"),
        add("--micro-batch", type=positive, help="the most sequences that a stage works on at once"),
        add("--weight-bits", type=int, choices=(4, 8, 16), help="in inference (default: as the config says)"),
        add("--kv-bits", type=int, choices=(8, 16), help="in inference (default: 16)"),
        add("--recompute", action="store_true", help="in training, keep only each layer's input"),
        add("--zero", type=int, choices=(0, 1), help="in training, 1 shards the optimizer over replicas (default: 1)"),
        add("--top", type=positive, help=f"how many layouts a ranking shows (default: {_SHOWN})"),
    ]


def _is_laid_out(arguments: argparse.Namespace) -> bool:
    return any((arguments.tp, arguments.pp, arguments.dp, arguments.ep, arguments.sp))


def gpus_taken(arguments: argparse.Namespace) -> int | None:
    """By the layout, where nothing else says how many there are."""
    if not _is_laid_out(arguments) or (arguments.nodes and not arguments.dp):
        return None
    tensor = arguments.tp or 1
    return (arguments.pp or 1) * (tensor * arguments.dp if arguments.dp else max(tensor, arguments.ep or 1))


def _layout(arguments: argparse.Namespace, gpus: int) -> Layout:
    tensor, pipeline = arguments.tp or 1, arguments.pp or 1
    if not arguments.dp and gpus % (tensor * pipeline):
        raise ValueError(f"tp {tensor} x pp {pipeline} does not divide {counted(gpus, 'GPU')}")
    if arguments.top:
        raise ValueError("--top is for a ranking: leave out the layout")
    return Layout(tensor, pipeline, arguments.dp or gpus // (tensor * pipeline), arguments.ep or 1, arguments.sp)


def _workload(arguments: argparse.Namespace, model: decoder.Decoder, gpus: int) -> Workload:
    phase = arguments.phase or PHASES[0]
    if phase == "train" and (arguments.weight_bits or arguments.kv_bits):
        raise ValueError("--weight-bits and --kv-bits are for inference: training is estimated in 16 bits")
    if phase != "train" and (arguments.recompute or arguments.zero is not None):
        raise ValueError("--recompute and --zero are for --phase train")
    bits = 16 if phase == "train" else arguments.weight_bits or model.weight_bits
    if not bits:
        raise ValueError("the model is quantised, and its config does not say to how many bits: give --weight-bits")
    batch = arguments.batch or gpus * _SEQUENCES_A_GPU[phase]
    length = arguments.length or min(_LENGTH, model.longest or _LENGTH)
    if max(batch, length) > _MOST_TOKENS:
        raise ValueError(f"--batch and --length may be at most {_MOST_TOKENS:,}")
    return Workload(
        phase=phase,
        batch=batch,
        length=length,
        micro_batch=arguments.micro_batch,
        weight_bits=bits,
        kv_bits=arguments.kv_bits or 16,
        recompute=arguments.recompute,
        shard_optimizer=arguments.zero != 0,
    )


def _figures(estimator: Estimator, step: Step) -> dict[str, float]:
    return {
        "microseconds": step.microseconds,
        "compute_microseconds": step.computing,
        "communication_microseconds": step.communicating,
        "communication_share": step.communicating / step.microseconds,
        "mfu": estimator.mfu(step),
        "tokens_per_second": estimator.work.batch * estimator.work.new_tokens / step.microseconds * 1e6,
    }


def _exchange(estimator: Estimator, exchange: Exchange, calls: int) -> dict[str, Any]:
    found, sent = estimator.explain(exchange), exchange.group is None
    return {
        "parallelism": exchange.parallelism,
        "collective": "send" if sent else exchange.collective,
        "nbytes": exchange.nbytes // 2 if sent else exchange.nbytes,
        "calls": calls,
        **{key: getattr(found, key) for key in ("gpus", "nodes", "library", "algorithm", "protocol", "microseconds")},
        "ring_microseconds": estimator.explain(exchange, ring_only=True).microseconds,
        "extrapolated": found.extrapolated,
        "notes": found.notes,
    }


def _report(estimator: Estimator, step: Step) -> dict[str, Any]:
    return {
        "layout": dict(zip(("tp", "pp", "dp", "ep", "sp"), step.layout, strict=True)),
        **_figures(estimator, step),
        "ring_only": _figures(estimator, estimator.step(step.layout, ring_only=True)),
        "micro_batch": step.micro_batch,
        "micro_batches": step.micro_batches,
        "pipeline_idle_share": step.idle_share,
        "memory_bytes": {name: round(size) for name, size in step.memory._asdict().items()},
        "exchanges": [_exchange(estimator, exchange, calls) for exchange, calls in step.exchanges.items()],
    }


_FIGURES = ("step", "communicating", "MFU", "tokens/s")


def _cells(figures: dict[str, Any]) -> list[str]:
    shares = (f"{figures[key]:.1%}" for key in ("communication_share", "mfu"))
    return [duration(figures["microseconds"]), *shares, f"{figures['tokens_per_second']:,.0f}"]


def _describe_step(report: dict[str, Any], step: Step, room: float) -> list[Part]:
    layout, memory = step.layout, step.memory
    parts: list[Part] = [
        f"\n{layout}, with micro-batches of {report['micro_batch']:,}, {report['micro_batches']:,} for each replica\n",
        table(("", *_FIGURES), [("estimate", *_cells(report)), ("ring-only model", *_cells(report["ring_only"]))]),
        f"\nMemory of the fullest GPU: {sum(memory) / GIB:.1f} of {room / GIB:.1f} usable GiB ({memory})",
    ]
    if layout.pipeline > 1:
        parts.append(f"A stage waits for others {report['pipeline_idle_share']:.1%} of the time.")
    rows = [
        (
            each["parallelism"],
            each["collective"] + " *" * each["extrapolated"],
            method(each["algorithm"], each["protocol"]),
            format_size(each["nbytes"]),
            *(f"{each[key]:,}" for key in ("gpus", "nodes", "calls")),
            *map(duration, (each["microseconds"], each["ring_microseconds"])),
        )
        for each in report["exchanges"]
    ]
    headers = ("for", "collective", "algorithm", "size", "GPUs", "nodes", "calls", "each", "ring-only")
    if rows:
        parts += ["", table(headers, rows, text_columns=3)]
    if any(each["extrapolated"] for each in report["exchanges"]):
        parts.append("\n* An extrapolation.")
    return parts + [f"  {note}" for note in dict.fromkeys(n for each in report["exchanges"] for n in each["notes"])]


def _describe_ranking(ranking: Ranking, reports: list[dict[str, Any]]) -> list[Part]:
    steps, fitting, too_large = ranking
    rows = [
        (str(step.layout), *_cells(each), f"{sum(step.memory) / GIB:.1f}", duration(each["ring_only"]["microseconds"]))
        for step, each in zip(steps, reports, strict=True)
    ]
    return [
        f"\nLayouts that fit in memory: {fitting:,} of {fitting + too_large:,}. The fastest:\n",
        table(("layout", *_FIGURES, "GiB", "ring-only step"), rows),
    ]


def answer(cluster: Cluster, arguments: argparse.Namespace) -> tuple[Outcome, list[Cluster]]:
    """Also the communicators of the layout, or of the best one, on which NCCL has algorithms to choose from."""
    layout = _layout(arguments, cluster.gpus) if _is_laid_out(arguments) else None
    model = decoder.load(arguments.subject)
    work = _workload(arguments, model, cluster.gpus)
    estimator = Estimator(model, work, cluster, arguments.library)
    ranking = Ranking([estimator.step(layout)], 1, 0) if layout else estimator.rank(arguments.top or _SHOWN)
    steps, fitting, too_large = ranking
    reports = [_report(estimator, step) for step in steps]
    notes = [_UNMEASURED]
    if any(each["collective"] == "all_to_all" for report in reports for each in report["exchanges"]):
        notes.append(_ALL_TO_ALL)
    if work.length > model.longest > 0:
        notes.append(f"The length is past the {model.longest:,} positions that the model's config allows.")
    total, active = model.parameters(), model.parameters(active=True)
    data: dict[str, Any] = {
        "model": {"name": arguments.subject, "parameters": total, "active_parameters": active},
        **{"system": cluster.system.name, "gpus": cluster.gpus, "nodes": cluster.nodes},
        **{key: getattr(work, key) for key in ("phase", "batch", "length", "weight_bits")},
        "flops": estimator.flops,
        "usable_memory_bytes": round(estimator.room),
        "notes": notes,
    }
    data |= reports[0] if layout else {"layouts": reports, "fitting": fitting, "too_large": too_large}
    size = f"{total / 1e9:,.2f}B parameters" + f", {active / 1e9:,.2f}B active" * (active < total)
    parts = [
        f"{arguments.subject}: {size}, {work.weight_bits}-bit weights",
        f"A {work.phase.replace('train', 'training')} step of {counted(work.batch, 'sequence')} "
        f"of {counted(work.length, 'token')}, on {cluster}",
        *([] if layout else _describe_ranking(ranking, reports)),
        *_describe_step(reports[0], steps[0], estimator.room),
        "",
        *notes,
    ]
    tuned = [each.group for each in steps[0].exchanges if each.group and each.collective != "all_to_all"]
    return Outcome(data, parts), [estimator.site(group) for group in tuned]
