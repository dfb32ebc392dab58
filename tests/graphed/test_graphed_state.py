"""Which changes to what a function uses make it capture again, and which do not."""

import copy
import gc
import logging
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import warploom as wl
from warploom.cudagraphs.api import MAX_RECAPTURES
from warploom.cudagraphs.state import Guards
from warploom.patching.quantized import convert
from warploom.torch_private.dynamo import thread_stance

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
    "forward": lambda m: setattr(m[2], "forward", torch.tanh),
    "hook": lambda m: m[0].register_forward_hook(lambda module, args, out: -out),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("named", [False, True])
def test_a_changed_module_takes_effect(rand, block, change, named):
    run, x = wl.graphed(block, watch=[block] if named else None), rand(3, 8)
    before = run(x)
    CHANGES[change](block)
    close(run(x), block(x))
    assert not torch.equal(run(x), before)


SCALE = 1.0


def scaled(x):
    return x * SCALE


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.config, self.adapters, self.gains = SimpleNamespace(scale=1.0), [], [1.0]

    def forward(self, x):
        for adapter in self.adapters:
            x = adapter(x)
        return scaled(x) * self.config.scale * self.gains[0]


@pytest.mark.parametrize("wrap", [lambda m: m, partial(torch.compile, backend="eager")])
def test_a_changed_python_value_takes_effect(rand, captures, monkeypatch, wrap):
    head, x = Head(), rand(3, 8)
    run = wl.graphed(wrap(head))
    changes = (
        lambda: None,
        lambda: setattr(head.config, "scale", 2.0),
        lambda: head.adapters.append(nn.Tanh()),
        lambda: head.gains.__setitem__(0, 3.0),
        lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0),
    )
    for change in changes:
        change()
        close([run(x), run(x)], [head(x)] * 2)
    assert len(captures) == len(changes)


def test_what_is_only_passed_through_takes_effect(rand):
    held, x = SimpleNamespace(name="a", table=rand(2)), rand(4)
    run = wl.graphed(lambda x: (x, held.name, held.table))
    run(x)
    held.name = "b"
    assert run(x)[1] == "b"
    held.table = rand(2)
    assert torch.equal(run(x)[2], held.table)


def test_one_of_many_models_far_away_takes_effect(rand, block, captures):
    tenants, x = {name: SimpleNamespace(pipeline=SimpleNamespace(model=block)) for name in range(300)}, rand(3, 8)
    app = SimpleNamespace(state=SimpleNamespace(registry=SimpleNamespace(tenants=tenants)))
    run = wl.graphed(lambda x: app.state.registry.tenants[7].pipeline.model(x))
    run(x)
    tenants[8].pipeline.model = nn.ReLU()
    close(run(x), block(x))
    tenants[7].pipeline.model = nn.Tanh()
    close(run(x), x.tanh())
    assert len(captures) == 2


def test_a_weight_that_only_our_kernel_reads_takes_effect_and_is_then_freed(device):
    store, x = ModuleType("store"), torch.eye(64, dtype=torch.bfloat16, device=device)[:4]
    run, old = wl.graphed(lambda x: wl.linear(x, store.weight)), []
    for value in 1, 2:
        store.weight = x.new_full((64, 64), value)
        old.append(weakref.ref(store.weight.untyped_storage()))
        assert (run(x) == value).all()
    gc.collect()
    assert old[0]() is None


def test_a_weight_that_is_transposed_where_it_lies_takes_effect(rand, block):
    run, x = wl.graphed(block), rand(3, 8)
    run(x)
    block[0].weight.data = block[0].weight.data.T
    close(run(x), block(x))


def test_a_global_hook_takes_effect(rand, block):
    run, x = wl.graphed(block), rand(3, 8)
    run(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: out + 1):
        close(run(x), block(x))
    close(run(x), block(x))


def test_a_number_on_the_cpu_is_compared_by_value():
    """A kernel gets it as an argument, and a write through NumPy leaves no other trace."""
    scale = torch.tensor(2.0)
    guards = Guards(lambda x: x * scale, (torch.ones(2),), {}, torch.device("cuda", 0))
    assert guards.holds()
    scale.numpy()[()] = 3
    assert not guards.holds()


@pytest.mark.parametrize("wrap", [lambda table: table, torch.Tensor.numpy])
def test_a_table_on_the_cpu_is_compared_by_value(wrap):
    table = wrap(torch.tensor([[1.0, 2.0], [3.0, 4.0]])[:, 1])
    guards = Guards(lambda x: x * table[1], (torch.ones(2),), {}, torch.device("cuda", 0))
    assert guards.holds()
    table[1] = 5
    assert not guards.holds()


def method_of(find, **attributes):
    class Server(SimpleNamespace):
        def predict(self, x):
            return find(self)(x)

    return Server(**attributes).predict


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
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
def test_a_traced_module(rand, block):
    run = wl.graphed(torch.jit.trace(block[0], x := rand(3, 8)), watch=[block])
    close(run(x), block[0](x))
    CHANGES["data"](block)
    close(run(x), block[0](x))


def test_a_rebound_variable_takes_effect(rand):
    weight, x = rand(4), rand(3, 4)
    run = wl.graphed(lambda x: x * weight)
    run(x)
    weight = rand(4)
    close(run(x), x * weight)


class Caching(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1], device=x.device)
        return x + self.table[: x.shape[1]]


@pytest.mark.parametrize("named", [False, True])
def test_a_module_that_grows_a_table_settles(rand, captures, named):
    module = Caching()
    run, counts = wl.graphed(module, lengths=(4, 8), watch=[module] if named else None), []
    for length in 3, 7, 2, 8, 4, 6:
        close(run(x := rand(2, length)), x + torch.arange(length, device=x.device))
        counts.append(len(captures))
    assert counts[3:] == [2 if named else 4] * 3


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_function_that_changes_what_it_reads_runs_eagerly(rand):
    run, x = wl.graphed(module := Counting()), rand(4)
    with pytest.warns(RuntimeWarning, match="changes on every call.*watch=") as heard:
        close(run(x), x * module.calls)
    assert heard[0].filename == __file__
    close([run(x), run(x)], [x * (module.calls - 1), x * module.calls])


def test_a_hook_that_collects_activations_runs_eagerly(rand, block):
    run, seen = wl.graphed(block), {}
    block[0].register_forward_hook(lambda module, args, out: seen.update(hidden=out))
    with pytest.warns(RuntimeWarning, match="stores a tensor"):
        run(rand(3, 8))
    run(x := rand(3, 8))
    close(seen["hidden"], nn.functional.linear(x, block[0].weight, block[0].bias))


def test_a_function_that_cannot_be_traced_runs_eagerly_unless_its_modules_are_named(rand, block, captures):
    lock, served, x = threading.Lock(), [], rand(3, 8)

    def locked(x):
        with lock:
            served.append(None)
            return block(x)

    line = locked.__code__.co_firstlineno + 1
    with pytest.warns(RuntimeWarning, match=f"cannot trace.*test_graphed_state.py:{line}\\b"):
        close(wl.graphed(locked)(x), block(x))
    assert not captures
    run = wl.graphed(locked, watch=[block])
    close(run(x), block(x))
    served.clear()
    close(run(x), block(x))
    assert len(captures) == 1 and not served


def test_named_modules_freeze_their_plain_values(rand, block, captures):
    run, x = wl.graphed(block, watch=[block]), rand(3, 8)
    before = run(x)
    block[1].eps = 1.0
    assert torch.equal(run(x), before) and len(captures) == 1


def test_logging_and_recurrent_layers_are_traced(rand, device, captures):
    log, layer = logging.getLogger(__name__), nn.GRU(4, 4, batch_first=True).to(device)

    def function(x):
        log.info("a request")
        return layer(x)[0]

    close(wl.graphed(function)(x := rand(4, 2, 4)), function(x), rtol=1e-2, atol=1e-2)
    assert len(captures) == 1


@pytest.mark.parametrize("stance", ["force_eager", "fail_on_recompile"])
def test_the_compilers_stance_changes_nothing(rand, captures, stance):
    run, x = wl.graphed(head := Head()), rand(3)
    with torch.compiler.set_stance(stance):
        for head.gains[0] in 1.0, 2.0:
            close([run(x), run(x)], [head(x)] * 2)
    assert len(captures) == 2


def compiles():
    return torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager")(torch.zeros(())).item()


def test_other_threads_compiled_code_stays_compiled():
    with ThreadPoolExecutor(1) as other, thread_stance("force_eager"):
        assert other.submit(compiles).result() and not compiles()
    assert compiles()


def test_a_stance_that_another_thread_sets_during_a_capture_ends_when_it_says(rand):
    theirs = []

    def function(x):
        if not theirs:
            theirs.append(other.submit(torch.compiler.set_stance, "force_eager").result())
        return x + 1

    with ThreadPoolExecutor(1) as other:
        wl.graphed(function, watch=[])(rand(4))
    meanwhile = compiles()
    theirs[0].__exit__(None, None, None)
    assert compiles() and not meanwhile


def test_graphs_are_captured_again_after_dynamo_forgets(rand, captures):
    run, x = wl.graphed(head := Head()), rand(3)
    run(x)
    torch.compiler.reset()
    head.gains[0] = 2.0
    close([run(x), run(x)], [2 * x] * 2)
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


def test_a_variable_that_keeps_changing_ends_the_capturing(rand, captures):
    run, x = wl.graphed(lambda x: x * step), rand(2)
    with pytest.warns(RuntimeWarning, match="eagerly from now on"):
        for step in range(2 * MAX_RECAPTURES):
            close(run(x), x * step)
    assert len(captures) == MAX_RECAPTURES


def test_occasional_changes_never_end_the_capturing(rand, block, captures):
    run = wl.graphed(block, watch=[block])
    for _ in range(2 * MAX_RECAPTURES):
        CHANGES["data"](block)
        run(rand(3, 8)), run(rand(4, 8))
    assert len(captures) == 2 * MAX_RECAPTURES


def test_a_change_to_an_optimised_models_original_config_is_seen():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 1, "intermediate_size": 32}
    config = LlamaConfig(vocab_size=50, use_cache=False, **sizes)
    wl.optimize(model := LlamaModel(config).bfloat16().eval())
    guards = Guards(model, (torch.ones(2, 4, dtype=torch.long),), {}, torch.device("cpu"))
    assert model.config is not config and guards.holds()
    config.num_hidden_layers = 1
    assert not guards.holds()


@pytest.mark.parametrize("watch", [False, True])
def test_a_quantised_layer_is_loaded_in_place_and_replaced(device, captures, watch):
    layer, other, stock = (nn.Linear(64, 64, device=device, dtype=torch.half) for _ in range(3))
    convert(layer, "w8a16"), convert(other, "w8a16")
    x, run = torch.randn(4, 64, device=device).half(), wl.graphed(layer, 4, watch=[layer] if watch else None)
    with torch.no_grad():
        assert torch.equal(run(x), layer(x))
        layer.load_state_dict({"weight": stock.state_dict()["weight"]}, strict=False)
        assert torch.equal(run(x), layer(x)) and len(captures) == 1
        layer.weight = other.weight
        assert torch.equal(run(x), layer(x)) and len(captures) == 2
        if watch:  # Dynamo's weak references forbid a swap
            convert(stock, "w8a16"), torch.utils.swap_tensors(layer.weight, stock.weight)
            assert torch.equal(run(x), layer(x))
