"""The code that `@op` generates, and the warm path that runs it, which otherwise only a GPU reaches."""

import random
from copy import copy
from dataclasses import is_dataclass

import pytest
import torch
from torch import Tensor

import warploom as wl
from warploom.formats.api import unwrap
from warploom.formats.packed import PackedWeight, Weight
from warploom.gemm.program import Program
from warploom.ops import dispatch, fallback
from warploom.ops.attention.kernels.build import SCALE, SOFTCAP
from warploom.ops.attention.kernels.records import Settled
from warploom.ops.call import Call
from warploom.ops.checksum.api import checksum  # noqa: F401
from warploom.ops.sample.api import sample  # noqa: F401
from warploom.runtime.arguments import Number, TensorMap
from warploom.runtime.launch import Runner, RunnerCache, signature
from warploom.runtime.target import H100

for name in "LSTM", "attention", "conv2d", "gated_delta_net", "moe", "paged_attention", "route", "sparse_conv3d":
    getattr(wl, name)  # an operator is declared when its name is first used


def declarations(base=Call):
    return [each for cls in base.__subclasses__() for each in (cls, *declarations(cls)) if hasattr(each, "overload")]


EVERY = pytest.mark.parametrize("cls", declarations(), ids=lambda cls: cls.__name__)


def draw_one(leaf, rng, scheme):
    if leaf.type is Tensor:
        return None if leaf.holes and rng.random() < 0.3 else torch.zeros(rng.randint(1, 50))
    if leaf.type == Weight:
        dense = torch.zeros(rng.randint(1, 50), 16, dtype=torch.bfloat16)
        return unwrap(wl.quantize(dense, scheme)) if scheme else dense
    if leaf.type is Program:
        return Program((("number", rng.randrange(9)),), tuple(rng.random() for _ in range(rng.randrange(3))))
    choices = {bool: (False, True), str: "abc", torch.dtype: (torch.half, torch.int8), Settled: [*Settled]}
    return rng.uniform(-1, 1) if leaf.type is float else rng.choice(choices.get(leaf.type, range(9)))


def draw(leaf, rng):
    scheme = rng.choice([None, "w8a16", "fp8"])
    if leaf.optional and rng.random() < 0.3:
        return None
    if leaf.many:
        return tuple(draw_one(leaf, rng, scheme) for _ in range(rng.randint(leaf.type == Weight, 3)))
    return draw_one(leaf, rng, scheme)


def calls(cls):
    """With values of the right types, which need not make sense together."""
    for rng in map(random.Random, range(12)):
        call = object.__new__(cls)
        for record in dict.fromkeys(leaf.record for leaf in cls.leaves if leaf.record):
            absent = record.optional and rng.random() < 0.3
            setattr(call, record.attribute, None if absent else object.__new__(record.type))
        for leaf in present(call):
            vars(leaf.owner(call))[leaf.attribute] = draw(leaf, rng)
        yield call, rng


def present(call):
    return [leaf for leaf in call.leaves if leaf.owner(call) is not None]


def value_of(call, leaf):
    return getattr(leaf.owner(call), leaf.attribute)


def changed(call, leaf, value):
    call = copy(call)
    if leaf.record:
        setattr(call, leaf.record.attribute, copy(leaf.owner(call)))
    vars(leaf.owner(call))[leaf.attribute] = value
    return call


def spelled(value, spell=id):
    """For comparing, with each tensor as `spell` has it."""
    if isinstance(value, PackedWeight):
        return value.format.name, spelled(value.parts, spell), value.shape
    if is_dataclass(value):
        return {name: spelled(each, spell) for name, each in vars(value).items()}
    if isinstance(value, tuple):
        return tuple(spelled(each, spell) for each in value)
    return spell(value) if isinstance(value, Tensor) else value


def key_of(call):
    key = call.options()
    assert signature(call.tensors(), key) is not None
    return hash(tuple(key)), key


def test_every_operator_is_declared():
    operators = "append_kv attention checksum conv2d grouped_linear linear lstm moe norm paged_attention rope route"
    assert {cls.operator for cls in declarations()} == {
        *operators.split(),
        "gated_delta_net",
        "sample",
        "sparse_conv3d",
    }


@EVERY
def test_a_call_passes_through_its_schema_but_for_its_eager_fields(cls):
    for call, _ in calls(cls):
        arguments, schema = call.flatten(), cls.overload._schema
        torch._C._check_schema_allow_fake_script_object(schema, *arguments)
        by_name = {each.name: argument for each, argument in zip(schema.arguments, arguments, strict=True)}
        for leaf in cls.leaves:
            call = changed(call, leaf, leaf.default) if leaf.eager else call
        assert spelled(cls.unflatten(*arguments)) == spelled(cls.unflatten(**by_name)) == spelled(call)
        written = [each.name for each in schema.arguments if each.is_write]
        assert written == [leaf.name for leaf in cls.leaves if leaf.mutable and not leaf.eager]


@EVERY
def test_the_key_follows_every_field_but_the_runtime_numbers(cls):
    for call, rng in calls(cls):
        for leaf in present(call):
            old, new = value_of(call, leaf), draw(leaf, rng)
            if (old is None) != (new is None):
                differs = True
            elif leaf.kind.key:
                differs = old is not None and leaf.kind.key(old) != leaf.kind.key(new)
            else:
                differs = not leaf.runtime and spelled(old, Tensor.size) != spelled(new, Tensor.size)
            assert (key_of(changed(call, leaf, new)) != key_of(call)) == differs, leaf.name


@EVERY
def test_slots_names_and_layouts_agree(cls):
    for call, _ in calls(cls):
        tensors, numbers, layouts = call.tensors(), call.numbers(), call.layouts()
        assert len(set(call.names())) == len(tensors) and None not in numbers
        assert spelled(call.with_tensors(tensors)) == spelled(call)
        for slot, (tensor, layout) in enumerate(zip(tensors, layouts.tensors(), strict=True)):
            assert layout is None if tensor is None else (layout.slot, layout.shape) == (slot, tensor.shape)
        for leaf in present(call):
            value, planned = value_of(call, leaf), value_of(layouts, leaf)
            if leaf.runtime and value is not None:
                assert numbers[planned.slot] == value
            elif leaf.is_tensor and isinstance(value, Tensor):
                assert tensors[planned.slot] is value and call.names()[planned.slot] == leaf.label
                assert (planned.slot in cls.mutable) == leaf.mutable
        if getattr(call, "softcap", None) and call.scale:
            assert (numbers[SCALE], numbers[SOFTCAP]) == (call.scale, call.softcap)


@pytest.fixture
def launched(monkeypatch):
    """Calls on the CPU are planned as for a GPU. For each: its runner, and the addresses and numbers that it reads."""
    seen = []

    def run(runner, addresses, numbers, out):
        blanks = [blank for launch in runner.plan.launches for _, blank in launch.arguments.blanks]
        slots = [b.matrix.slot if isinstance(b, TensorMap) else b.slot for b in blanks if not isinstance(b, Number)]
        read = {addresses[slot] for slot in slots if slot < len(addresses)}
        seen.append((runner, read, {numbers[blank.slot] for blank in blanks if isinstance(blank, Number)}))
        return torch.empty(runner.result[0]) if out is None else out

    monkeypatch.setattr(fallback, "has_kernel", lambda *_, **__: True)
    monkeypatch.setattr(dispatch, "describe", lambda _: H100)
    monkeypatch.setattr(dispatch, "_cache", RunnerCache())
    monkeypatch.setattr(Runner, "run", run)
    return seen


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def test_a_warm_call_launches_on_its_own_tensors_and_numbers(launched):
    for eps, scale, shift in (1e-5, 2.0, 3.0), (1e-3, 4.0, 5.0):
        x, gain, bias, weight = zeros(8, 64), zeros(64), zeros(32), wl.quantize(zeros(32, 64), "w8a16")
        norm = wl.Norm.rms(gain, eps)
        wl.linear(x, weight, bias, norm=norm, scale=scale, epilogue=lambda h, n: h + n, operands=(shift,))
        given = x, gain, bias, weight.data, weight.scales
        assert launched[-1] == (launched[0][0], set(map(Tensor.data_ptr, given)), {eps, 0.0, scale, shift})


def test_a_warm_call_still_refuses_overlap_and_bad_options(launched):
    rows, weight = zeros(24, 64), zeros(64, 64)
    wl.linear(rows[:8], weight, residual=rows[8:16], out=rows[8:16])
    wl.linear(rows[:8], weight, residual=rows[8:16], out=rows[16:])
    assert launched[0][0] is launched[1][0]
    for options, error, message in [
        ({"out": rows[4:12]}, ValueError, "out overlaps x"),
        ({"out": rows[12:20]}, ValueError, "out overlaps residual"),
        ({"out": rows[16:], "activation": ["relu"]}, ValueError, "activation is"),
        ({"out": rows[16:], "scale": "2"}, TypeError, "scale must be a number"),
    ]:
        with pytest.raises(error, match=message):
            wl.linear(rows[:8], weight, residual=rows[8:16], **options)
    assert len(launched) == 2
