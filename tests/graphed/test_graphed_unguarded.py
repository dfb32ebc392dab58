"""Changes that Dynamo's own guards miss: a class's methods, and whatever was absent."""

import contextlib
import operator
import os
from collections import ChainMap, OrderedDict, defaultdict
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import warploom as wl
from warploom.cudagraphs.state import Guards, Unwatchable

pytestmark = [pytest.mark.usefixtures("captures"), pytest.mark.filterwarnings("error:graphed")]
close = partial(assert_close, rtol=1e-4, atol=1e-4)


def test_a_method_that_is_replaced_on_its_class_takes_effect(rand, captures):
    class Base(nn.Module):
        def forward(self, x):
            return self.shift(x) * self.gain()

        def shift(self, x):
            return x + 1

        @staticmethod
        def gain():
            return 2

    class Layer(Base):
        def shift(self, x):
            return super().shift(x) + 1

    model, x = nn.Sequential(Layer()), rand(4, 8)
    run = wl.graphed(model)
    changes = (
        (Layer, "unread", 1),
        (Base, "shift", lambda self, x: x + 3),
        (Layer, "shift", lambda self, x: x - 1),
        (Base, "gain", staticmethod(lambda: 3)),
        (Layer, "forward", lambda self, x: -x),
        (Layer, "forward", lambda self, x: x.tanh()),
    )
    run(x)
    for change in changes:
        setattr(*change)
        close([run(x), run(x)], [model(x)] * 2)
    assert len(captures) == len(changes)


def test_a_replaced_method_takes_effect_though_no_object_is_kept(rand):
    class Steps:
        def first(self, x):
            return x + 1

        @classmethod
        def second(cls, x):
            return x * 2

    run, x = wl.graphed(function := lambda x: Steps.second(Steps().first(x))), rand(4)
    run(x)
    for change in ("first", lambda self, x: x - 1), ("second", classmethod(lambda cls, x: -x)):
        setattr(Steps, *change)
        close(run(x), function(x))


def test_a_new_environment_variable_matters_only_where_one_is_read(rand, captures, monkeypatch):
    reads, other, x = wl.graphed(lambda x: x * int(os.getenv("GAIN", "1"))), wl.graphed(torch.tanh), rand(4)
    monkeypatch.delenv("GAIN", raising=False)
    close([other(x), reads(x)], [x.tanh(), x])
    for name, value, gain in ("UNREAD", "5", 1), ("GAIN", "2", 2), ("GAIN", "3", 3):
        monkeypatch.setenv(name, value)
        close([other(x), reads(x)], [x.tanh(), gain * x])
    assert len(captures) == 4


MISSES = {  # what lacks it, how it is sought, and how it is added
    "key": (dict, operator.getitem, operator.setitem),
    "ordered key": (OrderedDict, operator.getitem, operator.setitem),
    "key with no default": (defaultdict, operator.getitem, operator.setitem),
    "chained key": (ChainMap, operator.getitem, operator.setitem),
    "attribute": (SimpleNamespace, getattr, setattr),
    "name in vars": (nn.Identity, lambda held, name: held.__dict__.get(name, 1), setattr),
    "asked of vars": (nn.Identity, lambda held, name: held.gain if name in held.__dict__ else 1, setattr),
    "slot": (type("Slots", (), {"__slots__": ("gain", "other")}), lambda held, _: held.gain, setattr),
    "class attribute": (lambda: type("Empty", (), {}), lambda held, _: held.gain, setattr),
    "module attribute": (partial(ModuleType, "empty"), lambda held, _: held.gain, setattr),
    "buffer": (nn.Identity, lambda held, _: held.gain, nn.Module.register_buffer),
    "index": (list, lambda held, _: held[0], lambda held, name, x: held.extend([x] * (name == "gain"))),
}


@pytest.mark.parametrize("name", MISSES)
def test_what_was_missing_takes_effect_and_its_neighbours_cost_no_capture(rand, captures, name):
    make, find, add = MISSES[name]
    held, x, gain = make(), rand(4), rand(4)

    def function(x):
        try:
            return x * find(held, "gain")
        except (LookupError, AttributeError):
            return x

    run = wl.graphed(function)
    close(run(x), x)
    add(held, "other", gain)
    close(run(x), x)
    assert len(captures) == 1
    add(held, "gain", gain)
    close(run(x), x * gain)


def test_a_name_that_was_missing_from_vars_is_never_stale():
    held = nn.Identity()

    def function(x):
        try:
            return x * held.__dict__["gain"]
        except KeyError:
            return x

    with contextlib.suppress(Unwatchable):  # on torch 2.11
        guards = Guards(function, (torch.ones(2),), {}, torch.device("cpu"))
        held.gain = 2
        assert not guards.holds()
