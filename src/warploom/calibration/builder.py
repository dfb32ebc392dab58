"""Fills a network's graph with its modules, and measures what they cost in accuracy."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from warploom.calibration.batches import Piece
from warploom.calibration.choice import WEIGHT_LEVELS, Coding
from warploom.calibration.layers import Convolution, Entry, Exit
from warploom.calibration.measure import Record, centred, run_in_fp32
from warploom.calibration.network import Activation, Network, Use

_HALF_REACH = torch.finfo(torch.float16).max / 8  # with room for images yet unseen


def fill(network: Network, records: dict[Activation, Record], chosen: dict[Activation, Coding], like: Tensor) -> None:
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
        steps = ((weight * units).abs().amax((1, 2, 3), keepdim=True) / WEIGHT_LEVELS).clamp(min=1e-30)
        weight = (weight * units / steps).round()
        drift = ((weight * steps / units - layer.weight).sum((2, 3)) * record.x_mean).sum(1)
        scale, bias = scale * steps.flatten() * x.step, bias - drift * scale
    weight = weight.to(x.dtype if x.dtype.is_floating_point else torch.int8)
    module = Convolution(layer.window, layer.activation, weight, scale / out.units, bias / out.units)
    module.out_dtype, module.out_scale = out.dtype, 1 / out.step
    module.residual_scale = codings[use.residual].step if use.residual else 1.0
    return module


class _Simulated(Interpreter):
    """The operator's reference, with sums in fp32, so that calibration compiles no kernel."""

    def call_module(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = self.fetch_attr(target)
        if not isinstance(module, Convolution):
            return module(*args)
        call = module.call(*args)
        return dataclasses.replace(call, x=call.x.float(), weight=call.weight.float()).reference()


def output_error(
    module: GraphModule, pieces: Sequence[Piece], exact: list[list[Tensor]], device: torch.device
) -> float:
    """The root mean square, relative to that of the outputs in fp32."""
    simulated, squares = _Simulated(copy.deepcopy(module).float()), []
    for piece, wanted in zip(pieces, exact, strict=True):
        pairs = zip(run_in_fp32(simulated, piece, device), wanted, strict=True)
        # An output whose shape depends on the data, as a detector's boxes do, counts as all wrong if that changes.
        gaps = [(a - b if a.shape == b.shape else b, b) for a, b in pairs]
        squares.append([[float(centred(each).square().sum()) for each in pair] for pair in gaps])
    errors, powers = torch.tensor(squares).sum(0).T
    return float((errors / powers.clamp(min=1e-30)).mean().sqrt())
