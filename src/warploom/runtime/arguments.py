"""A kernel's arguments as one tree of values, from which come both its C++ struct and its bytes."""

import struct
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch

from warploom.runtime.integers import ceil_div
from warploom.runtime.layout import VECTOR_BYTES, Layout

C_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "int",
    torch.int64: "i64",
}
_PACKABLE = (torch.float16, torch.bfloat16, torch.float32)
MAP_BYTES = 128
_MAP_MAX_PITCH = 2**40
_MAX_CORNER, _MAX_STEP = 128, 8


class Long(int):
    """An i64 field; a plain int is 32 bits."""


class Number(NamedTuple):
    """A float that each call supplies."""

    slot: int


class Integer(NamedTuple):
    """An i64 that each call supplies, among its addresses."""

    slot: int


class Address(NamedTuple):
    """A pointer that each call supplies, or without a slot the fixed address `offset`, by default null."""

    dtype: torch.dtype
    slot: int | None = None
    offset: int = 0

    @classmethod
    def of(cls, layout: Layout) -> "Address":
        return cls(layout.dtype, layout.slot, layout.offset)


class Traversal(NamedTuple):
    """How TMA's im2col mode walks an image. Each field has the vertical first."""

    lower: tuple[int, ...]  # the window's first place, from the first pixel
    upper: tuple[int, ...]  # its last, from the last pixel
    strides: tuple[int, ...]

    def allows(self, reach: int) -> bool:
        """With a tap so many pixels from the window's first."""
        corners = all(-_MAX_CORNER <= corner < _MAX_CORNER for corner in self.lower + self.upper)
        return corners and max(self.strides) <= _MAX_STEP and reach < 2 * _MAX_CORNER


class TensorMap(NamedTuple):
    """A TMA descriptor of a matrix, whose address each call supplies."""

    matrix: Layout
    box_rows: int  # 0 for a map that this launch never uses, which then costs a call nothing
    box_columns: int
    box_outer: tuple[int, ...] = ()  # the box's further sizes, outermost first, for a tensor of more than two axes
    traversal: Traversal | None = None  # for [images, height, width, channels], whose boxes' rows it picks
    swizzled: bool = True  # by the boxes' width in bytes

    @property
    def axes(self) -> list[tuple[int, int]]:
        """The (size, stride) of all but the columns, innermost first."""
        shape, strides = self.matrix.shape[-2::-1], self.matrix.strides[-2::-1]
        return list(zip(shape, strides, strict=True)) if self.box_outer or self.traversal else self.matrix.row_axes()

    @staticmethod
    def can_address_axes(layout: Layout) -> bool:
        """With each of its axes kept apart."""
        limit = _MAP_MAX_PITCH // layout.dtype.itemsize
        apart = all(layout.shape[-1] <= stride < limit for size, stride in layout.row_axes() if size > 1)
        return apart and 0 not in layout.shape and layout.rows_aligned(VECTOR_BYTES)

    @staticmethod
    def can_address(layout: Layout) -> bool:
        """As a matrix."""
        return len(layout.row_axes()) == 1 and TensorMap.can_address_axes(layout)


class Record:
    """A struct. Fields named in capitals are compile-time constants of its type, and take no bytes.

    Nor do those that are None or an empty list, which have the type Absent.
    """

    def __init__(self, type_name: str, /, **fields: Any) -> None:
        self.type_name = type_name
        self.constants = {name: value for name, value in fields.items() if name.isupper()}
        self.absent = [name for name, value in fields.items() if value in (None, [])]
        self.fields = {name: value for name, value in fields.items() if not name.isupper() and name not in self.absent}


_SCALARS = {
    int: ("int", "i"),
    float: ("float", "f"),
    Long: ("i64", "q"),
    Number: ("float", "f"),
    Integer: ("i64", "q"),
    Address: ("", "Q"),
}


def constant(name: str, value: bool | int | torch.dtype, prefix: str = "") -> str:
    if isinstance(value, torch.dtype):
        return f"using {name} = {C_TYPES[value]};"
    return f"[[maybe_unused]] {prefix}constexpr {type(value).__name__} {name} = {str(value).lower()};"


def _c_type(value: Any) -> str:
    if isinstance(value, Record):
        return value.type_name
    if isinstance(value, Address):
        return f"{C_TYPES[value.dtype]}*"
    return "TensorMap" if isinstance(value, TensorMap) else _SCALARS[type(value)][0]


def _declarations(record: Record, known: Container[str]) -> Iterator[str]:
    members = [constant(name, value, "static ") for name, value in record.constants.items()]
    members += [f"[[maybe_unused]] static constexpr Absent {name}{{}};" for name in record.absent]
    for name, value in record.fields.items():
        while isinstance(value, list):
            name, value = f"{name}[{len(value)}]", value[0]
        if isinstance(value, Record) and value.type_name not in known:
            yield from _declarations(value, known)
        members.append(f"{_c_type(value)} {name};")
    yield f"struct {record.type_name} {{\n" + "".join(f"  {line}\n" for line in members) + "};\n"


def declare(record: Record, known: Container[str] = ()) -> str:
    """C++ for the record's type, after those in it that no header has. The items of a list share one type."""
    return "".join(dict.fromkeys(_declarations(record, known)))


def _children(value: Any) -> list[Any] | None:
    return list(value.fields.values()) if isinstance(value, Record) else value if isinstance(value, list) else None


def _alignment(value: Any) -> int:
    if children := _children(value):
        return max(map(_alignment, children))
    return MAP_BYTES if isinstance(value, TensorMap) else struct.calcsize(_SCALARS[type(value)][1])


class Packed:
    """A record laid out by C's rules: the bytes that are known now, and where each call's values go."""

    def __init__(self, record: Record) -> None:
        self.data = bytearray()
        self.blanks: list[tuple[int, Address | Integer | Number | TensorMap]] = []
        self._append(record)

    def _append(self, value: Any) -> None:
        alignment = _alignment(value)
        self.data += bytes(-len(self.data) % alignment)
        if children := _children(value):
            for child in children:
                self._append(child)
            self.data += bytes(-len(self.data) % alignment)
        elif isinstance(value, int | float):
            self.data += struct.pack(_SCALARS[type(value)][1], value)
        elif isinstance(value, Address) and value.slot is None:
            self.data += struct.pack("Q", value.offset)
        else:
            self.blanks.append((len(self.data), value))
            self.data += bytes(alignment)

    def of_kind(self, kind: type) -> Iterator[tuple[int, Any]]:
        return ((position, value) for position, value in self.blanks if isinstance(value, kind))


def divisor(value: int) -> Record:
    """A number that a kernel divides by, as a multiplication and a shift."""
    shift = 31 + (value - 1).bit_length()
    return Record("Divisor", multiplier=Long(ceil_div(1 << shift, value)), shift=shift, value=value)


def view(type_name: str, layout: Layout, *, vector: int = 1, general: bool = False) -> Record:
    """A tensor of any strides seen as a matrix, for include/view.cuh.

    vector: how many neighbours in a row the kernel would like to move at once.
    general: keep the same type whether or not the tensor is broadcast.
    """
    axes = layout.row_axes()
    return Record(
        type_name,
        ROW_AXES=len(axes) if general or any(stride for _, stride in axes) else 0,
        COLUMNS_DIFFER=general or layout.strides[-1] != 0,
        VECTORS=vector > 1 and layout.dtype in _PACKABLE and layout.whole_vectors(vector),
        data=Address.of(layout),
        column_stride=Long(layout.strides[-1]),
        row_strides=[Long(stride) for _, stride in axes],
        row_sizes=[size for size, _ in axes],
    )
