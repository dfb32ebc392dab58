"""PackedWeight, the one representation of a quantised or sparse weight, and what operators ask of any weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from warploom.formats import repack
from warploom.formats.format import ROWS, Parts, Shape, WeightFormat
from warploom.formats.four_bit import FourBit
from warploom.formats.registry import FORMATS
from warploom.gemm.policies import operand_b
from warploom.runtime.checks import FLOATS, check_shape, check_tensor
from warploom.runtime.layout import Layout
from warploom.runtime.precision import exact_dtype
from warploom.torch_private.pytree import GetAttrKey, register_pytree_node
from warploom.torch_private.tracing import being_traced, readable

DENSE = "dense"  # in place of a format's name, in an operator's schema


@dataclass(eq=False)
class PackedWeight:
    """It is no tensor, so that a compiled call can rebuild it from the operator's arguments at next to no cost."""

    format: WeightFormat
    parts: Parts
    shape: Shape  # of the dense weight that it stands for

    @classmethod
    def from_source(cls, source: repack.Source) -> "PackedWeight":
        return cls(*repack.pack(source), source.shape)

    def source(self) -> repack.Source:
        """Of a four-bit weight."""
        assert isinstance(self.format, FourBit)
        return repack.stored(self.format, self.parts, self.shape)

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    @property
    def addressable(self) -> bool:
        """Whether kernels can read it. A compiler, or a pass over an exported program, may lay its parts out afresh."""
        return all(part.addressable(tensor) for part, tensor in zip(self.format.parts, self.parts, strict=True))

    def to(self, device: torch.device | str | int, *, copy: bool = False) -> "PackedWeight":
        """Addressable. It shares all of its parts or none, so that no later write to them can reach it by half."""
        device = torch.empty(0, device=device).device  # "cuda" has no index yet
        if not copy and self.device == device and self.addressable:
            return self
        pairs = zip(self.format.parts, self.parts, strict=True)
        copies = (part.empty(old.shape, old.dtype, device).copy_(old) for part, old in pairs)
        return PackedWeight(self.format, tuple(copies), self.shape)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.format.unpack(self.parts, self.shape, dtype)

    def expert(self, index: int) -> "PackedWeight":
        return PackedWeight(self.format, tuple(part[index] for part in self.parts), self.shape[1:])

    def can_narrow(self, axis: int, start: int) -> bool:
        axis = axis % len(self.shape) - len(self.shape)
        return axis < ROWS or isinstance(self.format, FourBit) or self.format.can_narrow(axis, start)

    def narrow(self, axis: int, start: int, length: int) -> "PackedWeight":
        """As Tensor.narrow. It is a view if kernels can read that; `.to(device, copy=True)` lets the whole go."""
        if not self.can_narrow(axis, start):
            raise ValueError(f"a weight in {self.format.name} cannot be cut at {start} along axis {axis}")
        axis, shape = axis % len(self.shape) - len(self.shape), list(self.shape)
        if not 0 <= start <= start + length <= shape[axis]:
            raise ValueError(f"a weight of shape {shape} has no {length} from {start} along axis {axis}")
        if length == shape[axis]:
            return self.to(self.device)
        shape[axis] = length
        if axis < ROWS:
            parts = tuple(part.narrow(0, start, length) for part in self.parts)
        elif self.format.can_narrow(axis, start):
            parts = self.format.narrow(self.parts, axis, start, length)
        else:
            return PackedWeight.from_source(repack.narrowed(self.source(), axis, start, length))
        return PackedWeight(self.format, parts, tuple(shape)).to(self.device)

    def check(self, names: Sequence[str], dtypes: Sequence[torch.dtype], device: torch.device) -> None:
        """The parts' dtypes, devices and shapes. dtypes: those allowed where the format fixes none."""
        format, shape = self.format, list(self.shape)
        for name, part, tensor in zip(names, format.parts, self.parts, strict=True):
            check_tensor(name, tensor, part.dtypes or dtypes, device)
        if being_traced(self.parts):  # it would guard every size, and the call is checked again when it runs
            return
        if len(shape) != 2 and not (len(shape) == 3 and format.stacks):
            raise ValueError(f"{names[0]} stands for a weight of shape {shape}, which {format.name} cannot hold")
        for name, tensor, wanted in zip(names, self.parts, format.shapes(self.shape, self.parts[0]), strict=True):
            check_shape(name, tensor, wanted, f"for a weight of shape {shape} in {format.name}")

    def validated(self) -> "PackedWeight":
        """Raises TypeError or ValueError unless the parts agree. Kernels trust them, so a file's are all checked."""
        self.check([part.name for part in self.format.parts], FLOATS, self.device)
        if readable(self.parts[0]):
            self.format.validate(self.parts, self.shape)
        return self

    def __deepcopy__(self, memo: Any) -> "PackedWeight":
        return self.to(self.device, copy=True)

    def __reduce__(self) -> Any:
        """Plain pickle cannot read a float8 tensor back."""
        parts = [part.view(torch.uint8) if part.element_size() == 1 else part for part in self.parts]
        return _unpickle, (self.format.name, parts, [part.dtype for part in self.parts], self.shape)


Weight = Tensor | PackedWeight
WeightLayout = Layout | PackedWeight  # as a plan sees it, with Layouts for parts


def _unpickle(name: str, parts: list[Tensor], dtypes: list[torch.dtype], shape: Shape) -> PackedWeight:
    weight = PackedWeight(FORMATS[name], tuple(map(Tensor.view, parts, dtypes)), shape).validated()
    return weight.to(weight.device) if readable(parts[0]) else weight


torch.serialization.add_safe_globals([_unpickle])
register_pytree_node(
    PackedWeight,
    lambda weight: ([weight.parts], [weight.format.name, *weight.shape]),
    lambda children, context: PackedWeight(FORMATS[context[0]], tuple(*children), tuple(context[1:])),
    serialized_type_name="warploom.PackedWeight",
    flatten_with_keys_fn=lambda weight: ([(GetAttrKey("parts"), weight.parts)], [weight.format.name, *weight.shape]),
)


def format_of(weight: Weight) -> WeightFormat | None:
    return weight.format if isinstance(weight, PackedWeight) else None


def parts_of(weight: Weight) -> Parts:
    return weight.parts if isinstance(weight, PackedWeight) else (weight,)


def policy_of(weight: WeightLayout, fast_accumulation: bool = False) -> operand_b.OperandB:
    if not isinstance(weight, PackedWeight):
        return operand_b.DENSE
    return (fast_accumulation and weight.format.fast_policy) or weight.format.policy


def order_of(weight: WeightLayout) -> Layout | None:
    """The column of x that each of its stored columns meets, unless that is its own."""
    parts: Any = weight.parts if isinstance(weight, PackedWeight) and weight.format.ordered else (None,)
    return parts[-1]


def rows_of(weight: WeightLayout, first: int, count: int) -> tuple[Layout, ...]:
    """The parts that hold these rows, and then any order."""
    if not isinstance(weight, PackedWeight):
        return (weight if count == weight.shape[ROWS] else weight.narrow(ROWS, first, count),)
    parts: Any = weight.parts
    return parts if count == weight.shape[ROWS] else weight.format.narrow(parts, ROWS, first, count)


def part_names(name: str, weight: Weight) -> list[str]:
    """What messages call the parts of the argument `name`."""
    others = weight.format.parts[1:] if isinstance(weight, PackedWeight) else ()
    return [name, *(f"{name}'s {part.name}" for part in others)]


def check_weight(name: str, weight: Weight, x: Tensor) -> None:
    """All but its own shape. torch.compile traces through this."""
    if isinstance(weight, PackedWeight):
        weight.check(part_names(name, weight), (x.dtype,), x.device)
    else:
        check_tensor(name, weight, (x.dtype,), x.device)


def multiply(x: Tensor, weight: Weight) -> Tensor:
    """x @ weight.T in fp32 or better, for a weight [N, K]. The caller turns autocast off."""
    if isinstance(weight, PackedWeight):
        return weight.format.multiply(x, weight.parts, weight.shape)
    return x.to(exact_dtype(x.dtype)) @ weight.to(exact_dtype(x.dtype)).T


def flatten(weights: Sequence[Weight]) -> tuple[list[Tensor], str, list[int]]:
    """Weights of one format as an operator's `Tensor[]`, `str` and `SymInt[]`. Graph nodes may stand for the parts."""
    parts = [part for weight in weights for part in parts_of(weight)]
    if not isinstance(weights[0], PackedWeight):
        return parts, DENSE, []
    return parts, weights[0].format.name, [size for weight in weights for size in weight.shape]


def unflatten(parts: Sequence[Tensor], name: str, sizes: Sequence[int]) -> tuple[Weight, ...]:
    if name == DENSE:
        return tuple(parts)
    if (format := FORMATS.get(name)) is None:
        raise ValueError(f"the weight's format is {name!r}, but must be one of {', '.join([DENSE, *FORMATS])}")
    each = len(format.parts)
    if len(parts) == each:
        return (PackedWeight(format, tuple(parts), tuple(sizes)),)
    if not parts or len(parts) % each:
        raise ValueError(f"a weight in {name} has {each} parts, not {len(parts)}")
    shapes = zip(sizes[::2], sizes[1::2], strict=True)  # only matrices come several at a time
    return tuple([PackedWeight(format, tuple(parts[i * each : (i + 1) * each]), s) for i, s in enumerate(shapes)])


def stack(experts: Sequence[Sequence[Weight]]) -> PackedWeight | None:
    """[experts, N, K] from each expert's row blocks, or None if no format can hold the values of them all."""
    blocks = [block for expert in experts for block in expert if isinstance(block, PackedWeight)]
    if len(blocks) < sum(map(len, experts)) or not blocks[0].format.stacks:
        return None
    format, heights = blocks[0].format, [block.shape[0] for block in experts[0]]
    alike = len({(block.format, block.parts[1].dtype) for block in blocks}) == 1
    if alike and not format.ordered and all(format.can_narrow(ROWS, height) for height in heights[:-1]):
        parts = (torch.cat(each).unflatten(0, (len(experts), -1)) for each in zip(*map(parts_of, blocks), strict=True))
        return PackedWeight(format, tuple(parts), (len(experts), sum(heights), blocks[0].shape[1])).to(blocks[0].device)
    if not all(isinstance(block.format, FourBit) for block in blocks):
        return None
    sources = map(PackedWeight.source, blocks)
    source = repack.stacked([list(islice(sources, len(expert))) for expert in experts])
    return PackedWeight.from_source(source) if source else None


def concatenate(blocks: Sequence[Weight]) -> PackedWeight | None:
    """Row blocks as one matrix, or None as for `stack`. Blocks whose activation orders differ cannot be joined."""
    stacked = stack([blocks])
    return stacked and stacked.expert(0)
