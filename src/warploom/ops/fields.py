"""What an operator's annotated fields mean, and the Python source that takes a call apart by them.

A field is a tensor, a `Weight`, an option or a runtime number. It may be optional, a `tuple[T, ...]`, or a record:
a dataclass of such fields. Address slots, number slots and the schema's arguments all follow the order of the fields.
"""

from collections.abc import Callable, Iterator
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from enum import Enum
from itertools import islice
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import torch

from warploom.formats import packed
from warploom.formats.packed import PackedWeight, Weight

_SCHEMAS = {torch.Tensor: "Tensor", bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}
_Mark = Enum("_Mark", "MUTABLE RUNTIME EAGER")
_T = TypeVar("_T")

Mutable = Annotated[_T, _Mark.MUTABLE]  # a tensor that the call writes
Runtime = Annotated[_T, _Mark.RUNTIME]  # a kernel's float argument, whose value neither checks nor plans may read
Eager = Annotated[_T, _Mark.EAGER]  # left out of a traced graph, where it has its default


@dataclass(frozen=True)
class Kind:
    """In `Annotated`, for an option that needs more than its type says. A string there is the caller's name for it."""

    schema: str | None = None  # its type in torch.library
    key: Callable[[Any], Any] | None = None  # all that checks and plans read of a value
    numbers: Callable[[Any], tuple[float, ...]] | None = None  # from the whole call, what it hands to the kernels
    dump: Callable[[Any], Any] | None = None  # from a value to the schema's type
    load: Callable[[Any], Any] | None = None  # and back


Size = Annotated[int, Kind("SymInt")]  # which a compiled graph may leave symbolic


def _unwrap(annotation: Any) -> tuple[Any, bool, list[Any]]:
    """The bare type, whether None is allowed, and the annotations."""
    if get_origin(annotation) is Annotated:
        bare, optional, marks = _unwrap(annotation.__origin__)
        return bare, optional, [*marks, *annotation.__metadata__]
    if get_origin(annotation) in (Union, UnionType) and annotation != Weight:
        (present,) = (each for each in get_args(annotation) if each is not NoneType)
        bare, _, marks = _unwrap(present)
        return bare, True, marks
    return annotation, False, []


class Field:
    """Each method that is named as one of `Call`'s yields the source of this field's items in that one's result."""

    def __init__(self, attribute: str, annotation: Any, default: Any, record: "Field | None" = None) -> None:
        self.attribute, self.record, self.default = attribute, record, None if default is MISSING else default
        self.type, self.optional, marks = _unwrap(annotation)
        self.many, self.holes = get_origin(self.type) is tuple, False
        if self.many:
            self.type, self.holes, _ = _unwrap(get_args(self.type)[0])
        kind = next((mark for mark in marks if isinstance(mark, Kind)), None)
        self.kind, self.is_tensor = kind or Kind(), self.type in (torch.Tensor, Weight) and not kind
        self.mutable, self.runtime, self.eager = (mark in marks for mark in _Mark)

        own = attribute.lstrip("_")
        label = next((mark for mark in marks if isinstance(mark, str)), own)
        self.name: str = f"{record.name}_{own}" if record else own  # in the schema
        self.label: str = f"{record.label}'s {label}" if record else label  # in errors
        self.path: str = f"{record.path if record else 'self'}.{attribute}"
        self.members = list(fields_of(self.type, self)) if is_dataclass(self.type) and not kind else []
        assert not (record and self.members), f"{self.name}: records do not nest"

    def owner(self, call: Any) -> Any:
        """What has this field as an attribute. An optional record may be None."""
        return getattr(call, self.record.attribute) if self.record else call

    def refilled(self, value: Any, tensors: Iterator[Any]) -> Any:
        """Its value, with the next of these in place of its tensors."""
        return tuple(islice(tensors, len(value))) if self.many else next(tensors)

    def parameters(self) -> dict[str, str]:
        """The types of its arguments in the schema, by name."""
        optional = self.optional or (self.record and self.record.optional)
        suffixes = {f"({self.name}!)": self.mutable, "?[]" if self.holes else "[]": self.many, "?": optional}
        bare = self.kind.schema or _SCHEMAS[self.type]
        return {self.name: bare + "".join(suffix for suffix, there in suffixes.items() if there)}

    def _read(self, function: str = "", absent: str = "None") -> str:
        """Source for the value, passed through a function, or for `absent` if it or its record is None."""
        missing = [self.record.path] if self.record and self.record.optional else []
        missing += [self.path] if self.optional and (function or absent != "None") else []
        value = f"{function}({self.path})"
        return f"({absent} if {' is None or '.join(missing)} is None else {value})" if missing else value

    def tensors(self) -> Iterator[str]:
        if self.is_tensor:
            yield "*" * self.many + self._read()

    def names(self) -> Iterator[str]:
        if self.is_tensor:
            yield f"*numbered({self.label!r}, {self.path})" if self.many else repr(self.label)

    def options(self) -> Iterator[str]:
        if self.kind.key:
            yield self._read(f"{self.name}_kind.key")
        elif self.many:
            yield self._read("len" if self.is_tensor else "tuple")
        elif self.runtime:
            yield from [self._read("type")] * self.optional
        elif not self.is_tensor:
            yield self._read()

    def numbers(self) -> Iterator[str]:
        if self.kind.numbers:
            yield f"*{self.name}_kind.numbers(self)"
        elif self.runtime:
            yield self._read(absent="0.0")

    def flatten(self) -> Iterator[str]:
        if not self.eager:
            convert = "list" if self.many else "bool" if self.type is bool else ""
            yield self._read(f"{self.name}_kind.dump" if self.kind.dump else convert)

    def unflatten(self) -> str:
        """Source for the value, from the schema's arguments. A record is absent if a member that it needs is."""
        if self.eager:
            return f"{self.name}_default"
        if self.members:
            members = ", ".join(f"{each.attribute!r}: {each.unflatten()}" for each in self.members)
            value = f"_make({self.name}_type, {{{members}}})"
        elif self.kind.load or self.many:
            value = f"{f'{self.name}_kind.load' if self.kind.load else 'tuple'}({self.name})"
        else:
            return self.name
        witness = next((each for each in self.members if not each.optional), self)
        return f"(None if {witness.name} is None else {value})" if self.optional else value


class _WeightField(Field):
    """A packed weight has a slot for each of its parts. Those in a tuple are all dense, or all of one format."""

    def refilled(self, value: Any, tensors: Iterator[Any]) -> Any:
        def refill(weight: Any) -> Any:
            is_packed = type(weight) is PackedWeight
            return replace(weight, parts=tuple(islice(tensors, len(weight.parts)))) if is_packed else next(tensors)

        return tuple(map(refill, value)) if self.many else refill(value)

    def parameters(self) -> dict[str, str]:
        return {self.name: "Tensor[]", f"{self.name}_format": "str", f"{self.name}_sizes": "SymInt[]"}

    @property
    def _weights(self) -> str:
        return self.path if self.many else f"({self.path},)"

    def _if_packed(self, function: str, otherwise: str) -> str:
        first = f"{self.path} and type({self.path}[0])" if self.many else f"type({self.path})"
        return f"({function}({self._weights}) if {first} is PackedWeight else {otherwise})"

    def tensors(self) -> Iterator[str]:
        yield "*" + self._if_packed("_parts", self._weights)

    def names(self) -> Iterator[str]:
        yield f"*_part_names({self.label!r}, {self._weights})"

    def options(self) -> Iterator[str]:
        yield self._if_packed("_packing", f"len({self.path})" if self.many else "None")

    def flatten(self) -> Iterator[str]:
        yield f"*packed.flatten({self._weights})"

    def unflatten(self) -> str:
        return f"packed.unflatten({', '.join(self.parameters())})" + ("" if self.many else "[0]")


def _parts(weights: tuple[PackedWeight, ...]) -> tuple[torch.Tensor, ...]:
    parts: tuple[torch.Tensor, ...] = ()
    for weight in weights:
        parts += weight.parts
    return parts


def _packing(weights: tuple[PackedWeight, ...]) -> tuple[Any, ...]:
    key: tuple[Any, ...] = ()
    for weight in weights:
        key += weight.format, weight.shape
    return key


def _part_names(name: str, weights: tuple[Weight, ...]) -> list[str]:
    return [part for pair in zip(numbered(name, weights), weights, strict=True) for part in packed.part_names(*pair)]


def fields_of(cls: Any, record: Field | None = None) -> Iterator[Field]:
    for each in fields(cls):
        field = Field(each.name, each.type, each.default, record)
        yield _WeightField(each.name, each.type, each.default, record) if field.type == Weight else field


def numbered(name: str, items: tuple[Any, ...]) -> list[str]:
    return [name] if len(items) == 1 else [f"{name}[{index}]" for index in range(len(items))]


def _make(record: type[_T], members: dict[str, Any]) -> _T:
    """Without its constructor's checks, which were made when it was traced."""
    made = object.__new__(record)
    made.__dict__.update(members)
    return made


def generate(cls: type, declared: list[Field], leaves: list[Field]) -> dict[str, Any]:
    """The methods that a warm call runs. They are straight-line code, as a dataclass's own are."""

    def items(method: str) -> str:
        return "".join(f"{source}, " for leaf in leaves for source in getattr(leaf, method)())

    source = f"""
def tensors(self): return ({items("tensors")})
def names(self): return ({items("names")})
def options(self): return [cls, {items("options")}]
def numbers(self): return ({items("numbers")})
def flatten(self): return ({items("flatten")})
def unflatten({", ".join(name for leaf in leaves if not leaf.eager for name in leaf.parameters())}):
    return cls({", ".join(field.unflatten() for field in declared)})
"""
    helpers = PackedWeight, numbered, _make, _parts, _packing, _part_names
    scope: dict[str, Any] = {"cls": cls, "packed": packed} | {helper.__name__: helper for helper in helpers}
    for field in *declared, *leaves:
        scope |= {f"{field.name}_{part}": getattr(field, part) for part in ("kind", "type", "default")}
    methods: dict[str, Any] = {}
    exec(compile(source, f"<{cls.__name__}>", "exec"), scope, methods)
    return methods | {"unflatten": staticmethod(methods["unflatten"])}
