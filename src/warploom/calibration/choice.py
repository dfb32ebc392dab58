"""From the measurements to each tensor's steps, and to the streams that stay in 16 bits."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.calibration.measure import SHAPES, Record
from warploom.calibration.network import Activation, Network, Stream, Use

WEIGHT_LEVELS = 127
_VECTOR = 16  # channels. Other 8-bit inputs would be repacked on every call
_MAX_K = 2**31 // (128 * 255)  # the largest K whose int32 accumulator cannot overflow
_CLIPPING_CAUTION = 2  # clipping is rare and large, so a few images tend to show less than there is
_ACCEPTABLE = 0.03**2  # for the whole model
_RUINOUS = 0.15**2  # for one stream, which then stays in 16 bits whatever that costs
_BUDGET = 0.2  # of the time that 8 bits would save
_WORTHWHILE = 2  # a stream's share of the error over its share of the saving
_MACS_A_BYTE = 110  # 16-bit multiply-adds in the time that an H100 moves one byte


class Coding(NamedTuple):
    """An integer n in channel c stands for n * step * units[c]. A stream's members share their units."""

    dtype: torch.dtype
    units: Tensor
    step: float = 1.0


class _Option(NamedTuple):
    codings: dict[Activation, Coding]
    error: float


def choose(network: Network, records: dict[Activation, Record]) -> tuple[dict[Activation, Coding], dict[str, str]]:
    """The 8-bit activations, and for each layer whose input is not among them, why."""
    options, reasons = {}, {}
    for stream in network.streams():
        if reason := _fallback_reason(stream):
            reasons[stream] = reason
        elif stream.readers:
            options[stream] = _best(stream, records)
    for stream in _sensitive(network, {stream: option.error for stream, option in options.items()}):
        error = options.pop(stream).error ** 0.5
        reasons[stream] = f"sensitive, as an 8-bit input would change the output by about {error:.1%}"
    codings = {activation: coding for option in options.values() for activation, coding in option.codings.items()}
    return codings, {use.layer.name: reason for stream, reason in reasons.items() for use in stream.readers}


def _fallback_reason(stream: Stream) -> str | None:
    if (channels := stream.members[0].channels) % _VECTOR:
        return f"the input has {channels} channel{'s' * (channels != 1)}, which is no multiple of {_VECTOR}"
    if any(use.layer.weight[0].numel() > _MAX_K for use in stream.readers):
        return "a sum of so many 8-bit products could overflow"
    return None


def _best(stream: Stream, records: dict[Activation, Record]) -> _Option:
    """The one of SHAPES with the least error. Rounding to a step s adds a variance of s ** 2 / 12.

    Finer steps for a channel make its weights smaller, and so coarser beside the other channels'.
    """
    ranges = {member: records[member].ranges() for member in stream.members}
    units = torch.stack([each / each.amax(1, keepdim=True) for each in ranges.values()]).amax(0)
    errors, steps = units.new_zeros(len(SHAPES)), {}
    for member, record in ((member, records[member]) for member in stream.members):
        dtype = torch.int8 if record.low.min() < 0 else torch.uint8
        step = (ranges[member] / units).amax(1) / torch.iinfo(dtype).max
        errors += (step[:, None] * units).square() @ record.weight / 12 + _CLIPPING_CAUTION * record.clipping
        steps[member] = dtype, step
    for use in stream.readers:
        weight, record = use.layer.weight, records[use.out]
        step = (weight.abs().amax((2, 3)) * units[:, None]).amax(2) / WEIGHT_LEVELS
        spread = (record.x_variance / units.square()).sum(1) * weight[0, 0].numel()  # the bias makes up for the mean
        errors += step.square() @ record.sum_weight * spread / 12
    # Units are applied before the activation, which only ReLU allows.
    if any(use.layer.activation not in (None, "relu") for use in stream.writers):
        errors[[share > 0 for share, _ in SHAPES]] = torch.inf
    best = int(errors.argmin())
    codings = {member: Coding(dtype, units[best], float(step[best])) for member, (dtype, step) in steps.items()}
    return _Option(codings, float(errors[best]))


def _time(network: Network, streams: Collection[Stream]) -> float:
    """Roughly, in bytes moved, with these streams in 8 bits."""
    narrow = {member for stream in streams for member in stream.members}

    def width(activation: Activation) -> int:
        return 1 if activation in narrow else 2

    def layer(use: Use) -> float:
        read, written = use.sizes
        traffic = read * width(use.x) + written * width(use.out) * (2 if use.residual else 1)
        return max(traffic, written * use.layer.weight[0].numel() * width(use.x) / 2 / _MACS_A_BYTE)

    return sum(map(layer, network.uses.values())) + sum(each.pooled * width(each) for each in network.activations())


def _sensitive(network: Network, errors: dict[Stream, float]) -> list[Stream]:
    """Those with the most error for the time that they save, while the budget lasts and the error is worth it."""
    fastest = _time(network, errors)
    saving = _time(network, ()) - fastest
    costs = {stream: max(1.0, _time(network, errors.keys() - {stream}) - fastest) for stream in errors}
    kept = [stream for stream, error in errors.items() if not error < _RUINOUS]
    rest = {stream: error for stream, error in errors.items() if stream not in kept}
    total = sum(rest.values())
    for stream in sorted(rest, key=lambda stream: -errors[stream] / costs[stream]):
        if sum(rest.values()) <= _ACCEPTABLE or errors[stream] * saving < _WORTHWHILE * total * costs[stream]:
            break
        if _time(network, rest.keys() - {stream}) - fastest <= _BUDGET * saving:
            kept.append(stream)
            del rest[stream]
    return kept
