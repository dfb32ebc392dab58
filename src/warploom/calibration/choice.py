"""From the measurements to each tensor's scales, the streams that stay in 16 bits, and the quantised layers."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.calibration.layers import Convolution, Entry, Exit
from warploom.calibration.measure import SHAPES, Record
from warploom.calibration.network import Activation, Network, Stream, Use

_WEIGHT_LEVELS = 127
_HALF_REACH = torch.finfo(torch.float16).max / 8  # with room for images yet unseen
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


def quantize(network: Network, records: dict[Activation, Record], like: Tensor) -> dict[str, str]:
    """Fills in the network's modules. Returns, for each layer whose input is not 8-bit, why."""
    codings, errors, reasons = {}, {}, {}
    for stream in network.streams():
        if reason := _fallback_reason(stream):
            reasons[stream] = reason
        elif stream.readers:
            codings[stream], errors[stream] = _best(stream, records)
    for stream in _sensitive(network, errors):
        del codings[stream]
        reasons[stream] = f"sensitive, as an 8-bit input would change the output by about {errors[stream] ** 0.5:.1%}"
    _fill(network, records, {member: coding for each in codings.values() for member, coding in each.items()}, like)
    return {use.layer.name: reason for stream, reason in reasons.items() for use in stream.readers}


def _fallback_reason(stream: Stream) -> str | None:
    if (channels := stream.members[0].channels) % _VECTOR:
        return f"the input has {channels} channel{'s' * (channels != 1)}, which is no multiple of {_VECTOR}"
    if any(use.layer.weight[0].numel() > _MAX_K for use in stream.readers):
        return "a sum of so many 8-bit products could overflow"
    return None


def _best(stream: Stream, records: dict[Activation, Record]) -> tuple[dict[Activation, Coding], float]:
    """The one of SHAPES with the least error, and that error. Rounding to a step s adds a variance of s ** 2 / 12.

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
        step = (weight.abs().amax((2, 3)) * units[:, None]).amax(2) / _WEIGHT_LEVELS
        spread = (record.x_variance / units.square()).sum(1) * weight[0, 0].numel()  # the bias makes up for the mean
        errors += step.square() @ record.sum_weight * spread / 12
    # Units are applied before the activation, which only ReLU allows.
    if any(use.layer.activation not in (None, "relu") for use in stream.writers):
        errors[[share > 0 for share, _ in SHAPES]] = torch.inf
    best = int(errors.argmin())
    codings = {member: Coding(dtype, units[best], float(step[best])) for member, (dtype, step) in steps.items()}
    return codings, float(errors[best])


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


def _fill(network: Network, records: dict[Activation, Record], chosen: dict[Activation, Coding], like: Tensor) -> None:
    wide = [each for each in network.activations() if each not in chosen]
    tensors = [tensor for each in wide for tensor in (records[each].low, records[each].high)]
    tensors += [use.layer.weight for use in network.uses.values() if use.x not in chosen]
    fits = all(tensor.abs().max() < _HALF_REACH for tensor in tensors)
    half = like.dtype if like.element_size() == 2 else torch.float16 if fits else torch.bfloat16
    codings = chosen | {each: Coding(half, torch.ones(each.channels, device=like.device)) for each in wide}
    modules: dict[Any, Any] = {node: _layer(use, codings, records[use.out]) for node, use in network.uses.items()}
    for kind, conversions in (Entry, network.entries), (Exit, network.exits):
        for node, (dtype, units, step) in ((node, codings[each]) for node, each in conversions.items()):
            modules[node] = kind(units * step, dtype)
    for node, module in modules.items():
        network.module.add_submodule(node.target, module)


def _layer(use: Use, codings: dict[Activation, Coding], record: Record) -> Convolution:
    """The operator works in the result's units. The input's go into the weight."""
    layer, x, out = use.layer, codings[use.x], codings[use.out]
    weight, scale, bias = layer.weight, layer.scale, layer.bias
    if not x.dtype.is_floating_point:
        units = x.units[:, None, None]
        steps = ((weight * units).abs().amax((1, 2, 3), keepdim=True) / _WEIGHT_LEVELS).clamp(min=1e-30)
        weight = (weight * units / steps).round()
        drift = ((weight * steps / units - layer.weight).sum((2, 3)) * record.x_mean).sum(1)
        scale, bias = scale * steps.flatten() * x.step, bias - drift * scale
    weight = weight.to(x.dtype if x.dtype.is_floating_point else torch.int8)
    module = Convolution(layer, weight, scale / out.units, bias / out.units)
    module.out_dtype, module.out_scale = out.dtype, 1 / out.step
    module.residual_scale = codings[use.residual].step if use.residual else 1.0
    return module
