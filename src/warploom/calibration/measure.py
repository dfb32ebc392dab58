"""Runs the network in fp32, and records how large each tensor gets and how sensitive the output is to it.

Half of the images give ranges. The other half show what those ranges would clip in images that they have not seen. The
gradient of a random projection of the output turns an error anywhere into an error of the output, so one backward pass
weighs every tensor. Errors are squared, and relative to the output.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node

from warploom.calibration.batches import Piece
from warploom.calibration.layers import Convolution
from warploom.calibration.network import Activation, Network
from warploom.calibration.trace import placed
from warploom.compiler.fusion.nodes import aten
from warploom.gemm.program import PRIMITIVES
from warploom.ops.conv.reference import convolve

# A channel's range is margin * own ** share * largest ** (1 - share), from its own peak and its tensor's. Early layers
# do best with a high share. In late ones a channel can be quiet until its class turns up, so its own peak says little.
SHAPES = [*((share, margin) for share in (0.75, 0.5, 0.25, 0.0) for margin in (1.0, 1.3)), (0.0, 0.7), (0.0, 0.5)]
_QUIETEST = 1 / 64  # of the tensor's peak
_PIXELS = (0, 2, 3)


@dataclasses.dataclass
class Record:
    """Of one activation, and of the layer that writes it. All but `clipping` are by channel."""

    low: Tensor
    high: Tensor
    weight: Any = 0.0  # the output's error, if every value that is not zero had an error of variance 1
    clipping: Any = 0.0  # the output's error from each of SHAPES
    sum_weight: Any = 0.0  # like weight, for the layer's sums
    x_mean: Any = 0.0
    x_variance: Any = 0.0

    def ranges(self) -> Tensor:
        """[SHAPES, channels]"""
        own = torch.maximum(self.high, -self.low)
        largest = own.max() + (own.max() == 0)
        share, margin = own.new_tensor(SHAPES).T[..., None]
        return margin * largest * (own / largest).clamp(min=_QUIETEST) ** share


def _centred(output: Tensor) -> Tensor:
    """Without each image's mean, which in logits may be large and says nothing."""
    rows = output.float().flatten(1) if output.dim() > 1 else output.float().reshape(-1, 1)
    return rows - rows.mean(1, keepdim=True) if rows.shape[1] > 1 else rows


def _run_in_fp32(interpreter: Interpreter, piece: Piece, device: torch.device) -> list[Tensor]:
    """The floating-point outputs. A model may write to its inputs, so it gets copies."""
    like, interpreter.extra_traceback = torch.empty(0, dtype=torch.float32, device=device), False
    results = interpreter.run(like, *(placed(tensor, like).clone() for tensor in piece.tensors))
    return [each.nan_to_num(0.0, 0.0, 0.0) for each in results if isinstance(each, Tensor) and each.is_floating_point()]


class _Exact(Interpreter):
    def __init__(self, network: Network) -> None:
        super().__init__(copy.deepcopy(network.module).float(), graph=network.graph)
        self.network = network
        self.seen: dict[Activation, list[Tensor]] = {}  # its values, and then its layer's sums and input

    def run_node(self, node: Node) -> Any:
        if not node.args:
            return super().run_node(node)
        (x, *others), _ = self.fetch_args_kwargs_from_env(node)
        if node in self.network.exits or node.target is aten.detach.default:
            return x
        if node.target is aten.copy.default:  # which has no gradient
            return x.clone().copy_(others[0])
        if activation := self.network.entries.get(node):
            x = x.float().clone()  # a tensor of its own, whose gradient is only that through our layers
            self.seen[activation] = [x if x.requires_grad else x.requires_grad_()]
            return x
        if use := self.network.uses.get(node):
            layer, (residual,) = use.layer, others
            sums = convolve(x, layer.weight, groups=1, **layer.window)
            h = torch.addcmul(layer.bias[:, None, None], sums, layer.scale[:, None, None])
            h = h if residual is None else h + residual
            h = PRIMITIVES[layer.activation].reference(h) if layer.activation else h
            self.seen[use.out] = [h, sums, x]
            return h
        return super().run_node(node)

    def extend_ranges(self, records: dict[Activation, Record]) -> None:
        for activation, (values, *_) in self.seen.items():
            low, high = values.amin(_PIXELS), values.amax(_PIXELS)
            record = records.setdefault(activation, Record(low, high))
            record.low, record.high = torch.minimum(record.low, low), torch.maximum(record.high, high)


def measure(
    network: Network, first: Sequence[Piece], second: Sequence[Piece], device: torch.device
) -> tuple[dict[Activation, Record], list[list[Tensor]]]:
    """Each activation's record, and the outputs for the second half."""
    exact, records, outputs = _Exact(network), dict[Activation, Record](), []
    for piece in first:
        _run_in_fp32(exact, piece, device)
        exact.extend_ranges(records)
    ranges = {activation: record.ranges() for activation, record in records.items()}
    random, images = torch.Generator().manual_seed(0), sum(piece.images for piece in second)
    for piece in second:
        with torch.enable_grad():
            results = _run_in_fp32(exact, piece, device)
            gradients = _gradients(results, [t for seen in exact.seen.values() for t in seen[:2]], random)
        exact.extend_ranges(records)
        outputs.append([result.detach() for result in results])
        part = piece.images / images
        for activation, (values, *layer) in exact.seen.items():
            record, gradient = records[activation], gradients.pop(0)
            record.weight += part * (gradient * (values != 0)).square().sum(_PIXELS)
            record.clipping += part * _clipping(values, gradient, ranges[activation])
            if layer:
                variance, mean = torch.var_mean(layer[1], _PIXELS, correction=0)
                record.sum_weight += part * gradients.pop(0).square().sum(_PIXELS)
                record.x_mean += part * mean
                record.x_variance += part * variance
    for use in network.uses.values():
        if not torch.stack([records[use.out].low, records[use.out].high]).isfinite().all():
            raise ValueError(f"{use.layer.name} gives NaN or infinity on these batches, even in fp32")
    return records, outputs


def _gradients(outputs: list[Tensor], inputs: list[Tensor], random: torch.Generator) -> list[Tensor]:
    """Each output counts alike, whatever its size."""
    rows = [_centred(output) for output in outputs if output.requires_grad]
    if not rows:
        raise ValueError(
            "no floating-point output of the model follows smoothly from its convolutions, so their errors cannot be "
            "weighed; calibrate the part that returns scores or features"
        )
    scales = [1 / (row.detach().norm() * len(rows) ** 0.5).clamp(min=1e-20) for row in rows]
    directions = [
        torch.randn(row.shape, generator=random).to(row) * scale for row, scale in zip(rows, scales, strict=True)
    ]
    try:
        gradients = torch.autograd.grad(rows, inputs, directions, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(f"calibration weighs errors by their gradients, and the model has none: {error}") from error
    return [gradient.nan_to_num(0.0, 0.0, 0.0) for gradient in gradients]


def _clipping(values: Tensor, gradient: Tensor, ranges: Tensor) -> Tensor:
    """An image's clipped values err together, so their effects add before they are squared."""
    where = (values.abs() > ranges.amin(0)[:, None, None]).nonzero(as_tuple=True)
    peaks, limits = values[where], ranges[:, where[1]]
    effects = (peaks.clamp(-limits, limits) - peaks) * gradient[where]
    return (effects @ torch.nn.functional.one_hot(where[0], len(values)).to(effects)).square().sum(1)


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
        pairs = zip(_run_in_fp32(simulated, piece, device), wanted, strict=True)
        # An output whose shape depends on the data, as a detector's boxes do, counts as all wrong if that changes.
        gaps = [(a - b if a.shape == b.shape else b, b) for a, b in pairs]
        squares.append([[float(_centred(each).square().sum()) for each in pair] for pair in gaps])
    errors, powers = torch.tensor(squares).sum(0).T
    return float((errors / powers.clamp(min=1e-30)).mean().sqrt())
