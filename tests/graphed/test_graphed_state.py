"""Which changes to what a function uses make it capture again, and which do not."""

import copy
import weakref
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import warploom as wl

pytestmark = [pytest.mark.usefixtures("captures"), pytest.mark.filterwarnings("error:graphed")]
close = partial(assert_close, rtol=1e-4, atol=1e-4)


CHANGES = {
    "load": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "assign": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}, assign=True),
    "data.copy_": lambda m: m[0].weight.data.copy_(m[0].weight * 2),
    "data": lambda m: setattr(m[0].weight, "data", m[0].weight.data * 2),
    "to": lambda m: m.bfloat16().float(),
    "layer": lambda m: m.__setitem__(2, nn.Tanh()),
    "append": lambda m: m.append(nn.Tanh()),
    "attribute": lambda m: setattr(m[1], "eps", 1.0),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: lambda x: m(x), lambda m: partial(m.forward)])
def test_a_changed_module_takes_effect(rand, block, change, wrap):
    run, x = wl.graphed(wrap(block)), rand(3, 8)
    before = run(x)
    CHANGES[change](block)
    close(run(x), block(x))
    assert not torch.equal(run(x), before)


def method_of(find, **attributes):
    class Server(SimpleNamespace):
        def predict(self, x):
            return find(self)(x)

    return Server(**attributes).predict


@dataclass(slots=True)
class Slotted:
    model: nn.Module

    def __call__(self, x):
        return self.model(x)


HOLDERS = {
    "a keyword's default": lambda m: lambda x, *, model=m: model(x),
    "an attribute's list": lambda m: method_of(lambda self: self.models[0], models=[m]),
    "an attribute's attribute": lambda m: method_of(lambda self: self.pipe.model, pipe=SimpleNamespace(model=m)),
    "a dict of objects": lambda m: method_of(lambda self: self.pipes["a"].model, pipes={"a": SimpleNamespace(model=m)}),
    "a slot": Slotted,
    "a class": lambda m: type("Server", (), {"model": m, "__call__": lambda self, x: self.model(x)})(),
    "the closure of __call__": lambda m: type("Server", (), {"__call__": lambda self, x: m(x)})(),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_module_is_found_wherever_it_is_held(rand, block, captures, holder):
    run, x = wl.graphed(HOLDERS[holder](block)), rand(3, 8)
    for _ in range(2):
        close(run(x), block(x))
    CHANGES["assign"](block)
    close(run(x), block(x))
    assert len(captures) == 2


def test_a_servers_new_model_takes_effect_and_its_logs_cost_no_capture(rand, block, captures):
    models, x = {"base": block}, rand(3, 8)
    predict = method_of(lambda self: [*self.models.values()][-1], models=models, served=0, log=[x], counts={"a": 0})
    run, server = wl.graphed(predict), predict.__self__
    for _ in range(3):
        server.log.append(run(x))
        server.served += 1
        server.counts["a"] += 1
    assert len(captures) == 1
    models["added"] = nn.Tanh()
    close(run(x), x.tanh())
    server.models = {"replaced": nn.ReLU()}
    close(run(x), x.relu())


def test_a_module_may_hold_its_own_graphed_forward(rand, block, captures):
    expected = block(x := rand(3, 8))
    block.forward = wl.graphed(block.forward)
    for _ in range(3):
        close(block(x), expected)
    assert len(captures) == 1


def test_requests_that_point_at_the_model_cost_no_capture(rand, block, captures):
    models = {"a": {"model": block, "hits": 0}}
    predict = method_of(lambda self: self.models["a"]["model"], models=models, sessions={}, unused={})
    run, server = wl.graphed(predict), predict.__self__
    for number in range(3):
        server.current, server.sessions[number] = SimpleNamespace(server=server), SimpleNamespace(model=block)
        models["a"]["hits"] += 1
        server.unused[number] = nn.Linear(1, 1)
        run(rand(3, 8))
    assert len(captures) == 1


def test_attributes_that_cannot_be_inspected_are_passed_over(rand, block):
    class Config:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    run = wl.graphed(method_of(lambda self: self.model, model=block, config=Config(), dead=[weakref.proxy(nn.Tanh())]))
    close(run(x := rand(3, 8)), block(x))


def test_a_model_that_a_helper_method_finds_is_watched(rand, block):
    class Server(SimpleNamespace):
        def find(self):
            return self.models["a"]

        def predict(self, x):
            return self.find()(x)

    server, x = Server(models={"a": block}), rand(3, 8)
    run = wl.graphed(server.predict)
    close(run(x), block(x))
    server.models["a"] = nn.Tanh()
    close(run(x), x.tanh())


def test_a_proxy_may_die_after_the_capture(rand, block):
    peer, x = type("Peer", (), {})(), rand(3, 8)
    peer.model = block
    predict = method_of(lambda self: self.peer.model, peer=weakref.proxy(peer))
    run = wl.graphed(predict)
    close(run(x), block(x))
    del peer
    predict.__self__.peer = SimpleNamespace(model=nn.Tanh())
    close(run(x), x.tanh())


def test_a_property_over_a_default_is_not_watched(rand, captures):
    class Base:
        gain = None

    class Scale(Base):
        gain = property(lambda self: [2.0])

        def __call__(self, x):
            return x * self.gain[0]

    run, x = wl.graphed(Scale()), rand(3, 8)
    for _ in range(3):
        close(run(x), 2 * x)
    assert len(captures) == 1


def test_a_held_tensor_or_a_new_adapter_takes_effect(rand):
    class Server(SimpleNamespace):
        def predict(self, x):
            return (self.adapter or torch.relu)(x * self.gains["all"] + self.index.shift)

    server, x = Server(adapter=None, gains={"all": rand(8)}, index=SimpleNamespace(shift=rand(8))), rand(3, 8)
    run = wl.graphed(server.predict)
    close(run(x), server.predict(x))
    changes = (
        (server.gains, "all", rand(8)),
        (vars(server.index), "shift", rand(8)),
        (vars(server), "adapter", nn.Tanh()),
    )
    for holder, name, value in changes:
        holder[name] = value
        close(run(x), server.predict(x))


@pytest.mark.parametrize("held", [[None], {0: None}])
def test_a_replaced_pipeline_takes_effect(rand, block, held):
    pipes, x = held.copy(), rand(3, 8)
    run = wl.graphed(method_of(lambda self: self.pipes[0].model, pipes=pipes))
    for model in block, nn.Tanh():
        pipes[0] = SimpleNamespace(model=model)
        close(run(x), model(x))


def test_the_first_layer_of_an_empty_container_takes_effect(rand):
    layers, x = nn.Sequential(), rand(3, 8)
    run = wl.graphed(layers)
    close(run(x), x)
    layers.append(nn.Tanh())
    close(run(x), x.tanh())


def test_a_hook_in_place_of_another_and_what_it_closes_over(rand, block):
    run, x, shifts = wl.graphed(block), rand(3, 8), {"out": rand(4)}
    with block.register_forward_hook(lambda module, args, out: -out):
        close(run(x), block(x))
    block.register_forward_hook(lambda module, args, out: out + shifts["out"])
    close(run(x), block(x))
    shifts["out"] = rand(4)
    close(run(x), block(x))


def test_a_private_switch_takes_effect(rand):
    class Adapter(nn.Module):
        def forward(self, x):
            return x if self._disabled else x + 1

    module, x = Adapter(), rand(3)
    run = wl.graphed(module)
    for module._disabled in False, True, False:
        close(run(x), module(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_module(rand, block):
    run = wl.graphed(torch.jit.trace(block[0], x := rand(3, 8)))
    close(run(x), block[0](x))
    CHANGES["data"](block)
    close(run(x), block[0](x))


def test_a_rebound_variable_takes_effect(rand):
    weight, x = rand(4), rand(3, 4)
    run = wl.graphed(lambda x: x * weight)
    run(x)
    weight = rand(4)
    close(run(x), x * weight)


def test_a_module_that_counts_and_caches_keeps_its_graphs(rand, captures):
    class Caching(nn.Module):
        calls, table = 0, None

        def forward(self, x):
            self.calls += 1
            if self.table is None or len(self.table) < x.shape[1]:
                self.table = torch.arange(x.shape[1], device=x.device)
            return x + self.table[: x.shape[1]]

    run = wl.graphed(Caching(), lengths=(4, 8))
    for length in 3, 7, 2, 8, 4:
        close(run(x := rand(2, length)), x + torch.arange(length, device=x.device))
    assert len(captures) == 2


def test_train_and_eval(rand):
    module, x = nn.Dropout().eval(), rand(4, 64)
    run = wl.graphed(module)
    for training in False, True, False:
        module.train(training)
        assert torch.equal(run(x), x) != training


def test_one_inside_another_and_copies(rand, block, captures):
    inner, x = wl.graphed(block), rand(3, 8)
    outer = wl.graphed(lambda x: inner(x) + 1)
    close(outer(x), block(x) + 1)
    assert len(captures) == 1
    CHANGES["assign"](block)
    close(outer(x), block(x) + 1)
    close(inner(x), copy.deepcopy(inner)(x))


def test_a_variable_that_keeps_changing_is_reported(rand):
    run, x = wl.graphed(lambda x: x * step), rand(2)
    with pytest.warns(RuntimeWarning, match="captures on every call"):
        for step in range(10):
            close(run(x), x * step)
