import copy
import threading
import weakref
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import warploom as wl
from warploom.integrations.graphed.api import MAX_KINDS

pytestmark = [pytest.mark.usefixtures("captures"), pytest.mark.filterwarnings("error:graphed")]
close = partial(assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture
def rand(device):
    return partial(torch.randn, device=device)


@pytest.fixture
def block(device):
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4)).to(device).eval()


def test_results_belong_to_the_caller(rand):
    run, x, y = wl.graphed(lambda x: (x * 2, x, x[:, 1:])), rand(10, 10), rand(10, 10)
    first, second = run(x), run(y)
    close(first, (x * 2, x, x[:, 1:]))
    close(second, (y * 2, y, y[:, 1:]))


def test_graphs_are_bounded_and_larger_batches_run_eagerly(rand, captures):
    run, x = wl.graphed(torch.sin, 48), rand(1000, 3)
    for rows in range(1001):
        assert torch.equal(run(x[:rows]), x[:rows].sin())
    assert captures == [(rows, 3) for rows in (1, 2, 4, 8, 16, 32, 48)]


def test_a_changing_number_stops_making_graphs(rand, captures):
    run, x = wl.graphed(torch.mul), rand(2, 3)
    with pytest.warns(RuntimeWarning, match="kinds of call"):
        for scale in range(2 * MAX_KINDS):
            close(run(x, scale), x * scale)
    assert len(captures) == MAX_KINDS


def test_equal_constants_of_other_types_are_other_calls(device):
    run, x = wl.graphed(torch.mul), torch.ones(2, dtype=torch.int32, device=device)
    assert [run(x, scale).dtype for scale in (1, 1.0)] == [torch.int32, torch.float32]
    assert [run(x, scale).signbit().all().item() for scale in (0.0, -0.0)] == [False, True]


def test_warmup_captures_everything_largest_first(rand, captures):
    def function(x, *, scale):
        return x * scale

    run, scale = wl.graphed(function, 4, lengths=(6, 3)), rand(1, 1, 2)
    run.warmup(rand(9, 5, 2), scale=scale)
    wanted = [(rows, length, 2) for rows in (4, 2, 1) for length in (6, 3)]
    assert captures == wanted
    for x in (rand(rows, length, 2) for rows in range(1, 6) for length in range(8)):
        close(run(x, scale=scale), x * scale)
    assert captures == wanted


@pytest.mark.parametrize("shapes", [[], [(0, 4)], [(3, 0)]])
def test_warmup_says_when_it_has_no_example(rand, captures, shapes):
    with pytest.warns(RuntimeWarning, match="warmup captures nothing"):
        wl.graphed(torch.relu, lengths=(8,)).warmup(*map(rand, shapes))
    assert not captures


def test_padding_is_zero_after_a_larger_call(rand):
    run = wl.graphed(lambda x: x.sum(1) + 0 * x.sum(), 8, lengths=[8])
    run(rand(7, 7))
    run(rand(8, 8) * torch.nan)
    close(run(x := rand(5, 3)), x.sum(1))


def test_nested_arguments_and_results(rand, captures):
    Pair = namedtuple("Pair", "a b")

    def function(items, pair, *, options):
        total = items[0] + items[1]["x"] * pair.a + pair.b
        return {"sum": [total, None], "pair": Pair(total.T, options["name"])}

    run = wl.graphed(function)
    for rows in 5, 7, 6:
        args = [rand(rows, 8), {"x": rand(rows, 1)}], Pair(rand(()), rand(1, 8))
        got, wanted = run(*args, options={"name": "n"}), function(*args, options={"name": "n"})
        close((got["sum"], got["pair"].a), (wanted["sum"], wanted["pair"].a))
        assert got["pair"].b == "n"
    assert len(captures) == 1


def test_sizes_that_equal_a_bucket_by_chance_are_kept(rand):
    weight = rand(4, 8)

    def function(x):
        return x @ weight, x @ x.mT, x.sum(1), x.transpose(0, 1)

    run = wl.graphed(function, 4, lengths=(8,))
    for x in rand(4, 8, 4), rand(3, 5, 4), rand(4, 4, 4), rand(1, 1, 4):
        close(run(x), function(x))


def test_a_weight_argument_is_not_padded_when_it_matches_the_batch(rand, captures):
    def function(x, keys):
        return (x @ keys.T).softmax(1) @ keys

    run, keys = wl.graphed(function), rand(5, 3)
    for rows in 6, 5:
        close(run(x := rand(rows, 3), keys), function(x, keys))
    assert len(captures) == 1
    with pytest.warns(RuntimeWarning, match="changes a result"):  # with no earlier call to learn from
        close(wl.graphed(function)(x, keys), function(x, keys))


@pytest.mark.parametrize("function", [lambda x: x.softmax(0), lambda x: x.mean(1), lambda x: x.flip(1)])
def test_a_function_that_sees_the_padding_runs_eagerly(rand, function):
    run = wl.graphed(function, lengths=(8,))
    close(run(x := rand(8, 8)), function(x))
    with pytest.warns(RuntimeWarning, match="eagerly"):
        close(run(x := rand(5, 5)), function(x))
    close(run(x := rand(6, 7)), function(x))


def test_a_window_longer_than_the_shortest_probe(rand):
    run = wl.graphed(lambda x: x[:, 4], lengths=(16,))
    close(run(x := rand(3, 9)), x[:, 4])


def test_layouts(rand):
    run = wl.graphed(torch.relu)
    x = rand(3, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    close(run(x), x.relu(), check_stride=True)
    close(run(y := rand(1, 4, 5, 12)[..., ::2].expand(3, -1, -1, -1)), y.relu())


def test_random_numbers_are_new_each_call(rand):
    run, x = wl.graphed(lambda x: x + torch.rand_like(x)), rand(3, 64) * 0
    assert not torch.equal(run(x), run(x))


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


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_a_nested_tensor_runs_plainly(rand, captures):
    x = torch.nested.nested_tensor([rand(2), rand(3)])
    close(wl.graphed(torch.relu)(x).unbind(), x.relu().unbind())
    assert not captures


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


def test_modes_share_graphs_and_backward_raises(rand, block, captures):
    run, x = wl.graphed(block), rand(3, 8)
    for mode in torch.inference_mode, torch.no_grad, torch.enable_grad:
        with mode():
            close(y := run(x.clone()), wanted := block(x))
            assert (y.is_inference(), y.requires_grad) == (wanted.is_inference(), wanted.requires_grad)
    assert len(captures) == 1
    with pytest.raises(RuntimeError, match="no gradient"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="no gradient"):
        (wl.graphed(torch.sin)(x.requires_grad_()) + x).sum().backward()


def test_threads(rand, block):
    run, results = wl.graphed(block, 8), {}
    inputs = [rand(rows, 8) for rows in (3, 4, 5, 8)]

    def work(x):
        results[x] = [run(x) for _ in range(20)]

    threads = [threading.Thread(target=work, args=(x,)) for x in inputs]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    for x in inputs:
        close(results[x], [block(x)] * 20)


def test_one_inside_another_and_copies(rand, block, captures):
    inner, x = wl.graphed(block), rand(3, 8)
    outer = wl.graphed(lambda x: inner(x) + 1)
    close(outer(x), block(x) + 1)
    assert len(captures) == 1
    CHANGES["assign"](block)
    close(outer(x), block(x) + 1)
    close(inner(x), copy.deepcopy(inner)(x))


def test_with_torch_compile_outside_and_inside(rand, block, captures):
    x, graphs = rand(3, 8), []
    run = wl.graphed(block)
    close(torch.compile(lambda x: run(x), backend="eager", fullgraph=True)(x), block(x))
    assert not captures
    compiled = torch.compile(lambda x: x.sin(), backend=lambda graph, _: graphs.append(graph) or graph)
    close(wl.graphed(compiled)(x), x.sin())
    assert len(graphs) == x.is_cuda  # Dynamo stands aside for the tape


def test_a_transformers_encoder(device, captures, monkeypatch):
    from transformers import BertConfig, BertModel

    if device == "cpu":  # as it does by itself in a capture
        monkeypatch.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = BertModel(BertConfig(vocab_size=50, **sizes)).to(device).eval()
    run = wl.graphed(model, 4, lengths=(16,))
    for shape in (3, 9), (4, 16), (3, 5):
        tokens = torch.randint(50, shape, device=device)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        got, wanted = run(**inputs), model(**inputs)
        assert type(got) is type(wanted)
        close(dict(got), dict(wanted))
    assert len(captures) == 1


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda x: x.mean(0), ValueError, "no batch axis"),
        (lambda x: (x, x.sum()), ValueError, "result 1 .* no batch axis"),
        (lambda x: x.flatten(), ValueError, "cannot cut the padding"),
        (lambda x: (x, len(x)), ValueError, "plain values"),
        (lambda x: (x, object()), TypeError, "returns a object"),
        (lambda x: x[:, 1:].relu_(), RuntimeError, "writes to its tensor argument 0"),
        (lambda x: x @ x, RuntimeError, "3x4 and 3x4"),
    ],
)
def test_refusals(rand, function, error, cause):
    before = (x := rand(3, 4)).clone()
    run = wl.graphed(function)
    for _ in range(2):
        with pytest.raises(error, match=cause):
            run(x)
    assert torch.equal(x, before)


def test_writing_to_state_is_refused_and_undone(rand, block):
    before = copy.deepcopy(block.train().state_dict())
    with pytest.raises(RuntimeError, match="did not make"):
        wl.graphed(block)(rand(3, 8))
    assert_close(block.state_dict(), before, rtol=0, atol=0)


def test_an_opaque_argument_is_refused(rand):
    with pytest.raises(TypeError, match="argument is a Tanh"):
        wl.graphed(lambda x, f: f(x))(rand(2), nn.Tanh())


def test_a_little_padding_does_not_vouch_for_a_lot(rand):
    run = wl.graphed(lambda x: x.mean(1), lengths=(128,))
    run(rand(2, 127))
    with pytest.warns(RuntimeWarning, match="eagerly"):
        close(run(x := rand(2, 70)), x.mean(1))


def test_a_variable_that_keeps_changing_is_reported(rand):
    run, x = wl.graphed(lambda x: x * step), rand(2)
    with pytest.warns(RuntimeWarning, match="captures on every call"):
        for step in range(10):
            close(run(x), x * step)
