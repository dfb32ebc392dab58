"""The attention operators under torch.compile, torch.export, opcheck and autograd, and ahead of time."""

import subprocess
import sys

import pytest
import torch
from attention_inputs import dense, indices, normal, paged, random_ranges, rms_pair, rope
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from traps import ON_GPU

import warploom as wl
from warploom.bench import runner, suite
from warploom.runtime.plan import dry_run
from warploom.runtime.target import H100


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def every_option(q, k, v, sinks, key_range):
    options = {"causal": True, "scale": 0.3, "window": 5, "softcap": 9, "sinks": sinks, "key_range": key_range}
    return wl.attention(q, k, v, return_lse=True, **options)


def fused(gain, cos, sin, **call):
    return wl.paged_attention(**call, qk_norm=(wl.Norm.rms(gain, 1e-6),) * 2, rope=wl.Rope(cos, sin), window=20)


def in_one_cache(q, k, v, cache, page_table, kv_lengths, slots):
    wl.append_kv(v, k, cache[0, 0], cache[0, 1], slots)
    return wl.paged_attention(q, cache[1, 0], cache[1, 1], page_table, kv_lengths, k=k, v=v)


def case(device, name, batch):
    """A function, and tensors for it that hold no NaN."""
    call = paged(device, [30, 17, 40][:batch], [7, 6, 9][:batch] if name == "fused" else None, append=name != "paged")
    call |= {name: call[name].nan_to_num() for name in ("k_pages", "v_pages")}
    qkv, turn = dict(zip("qkv", dense(device, 4 + batch, 9 + batch, batch=batch), strict=True)), rope(device, 50, 64)
    tables, slots = {"cos": turn.cos, "sin": turn.sin}, {"slots": indices(device, [3, -1, 17][:batch])}
    if name == "one cache":
        cache = torch.stack((call.pop("k_pages"), call.pop("v_pages"))).repeat(2, 1, 1, 1, 1, 1)
        return in_one_cache, call | slots | {"cache": cache}
    ranges = {"sinks": normal(device, 4), "key_range": random_ranges(device, batch, 4 + batch, 9)}
    return {
        "plain": lambda: (wl.attention, qkv),
        "every option": lambda: (every_option, qkv | ranges),
        "paged": lambda: (wl.paged_attention, call),
        "fused": lambda: (fused, call | tables | {"gain": normal(device, 64)}),
        "append": lambda: (wl.append_kv, {key: call[key] for key in ("k", "v", "k_pages", "v_pages")} | slots),
        "rope": lambda: (
            lambda x, positions, cos, sin: wl.Rope(cos, sin, interleaved=True)(x, positions),
            {"x": call["q"], "positions": call["kv_lengths"]} | tables,
        ),
    }[name]()


NAMES = ["plain", "every option", "paged", "fused", "append", "rope"]


def copies(tensors):
    return tree_map_only(torch.Tensor, torch.clone, tensors)


def assert_agrees(fast, function, tensors):
    """In the result, and in what happens to the inputs."""
    ours, theirs = copies(tensors), copies(tensors)
    torch.testing.assert_close(fast(**ours), function(**theirs), rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("name", [*NAMES, "one cache"])
def test_one_graph_serves_other_batches_and_lengths(device, name):
    counter = CompileCounterWithBackend("aot_eager")
    function = case(device, name, 2)[0]
    fast = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    with torch.fx.experimental._config.patch(use_duck_shape=False), torch._dynamo.config.patch(error_on_recompile=True):
        for batch in 2, 3:
            assert_agrees(fast, function, case(device, name, batch)[1])
    assert "torch.ops.warploom." in counter.graphs[-1].code


@ON_GPU
def test_inductor_writes_the_callers_cache(device):
    function, tensors = case(device, "one cache", 2)
    with torch.inference_mode():
        assert_agrees(torch.compile(function, fullgraph=True), function, tensors)


def test_changed_numbers_take_effect_and_bad_ones_are_named(device):
    def function(q, k, v, number):
        return wl.attention(q, k, v, causal=True, scale=number / 8, window=number, softcap=number)

    inputs, fast = dense(device, 5, 9), torch.compile(function, backend="aot_eager")
    for number in 2, 3, 4:
        assert torch.equal(fast(*inputs, number), function(*inputs, number))
    with pytest.raises(ValueError, match="softcap must be positive"):
        fast(*inputs, -1)


def test_the_first_use_may_be_inside_a_compiled_function():
    code = """if True:
        import torch, warploom as wl

        def function(x, table, zeros):
            x = wl.Rope(table, table)(wl.attention(x, x, x), zeros)
            return wl.paged_attention(x[0], x, x, zeros[None], zeros + 1)

        inputs = torch.randn(1, 1, 4, 8), torch.randn(3, 4), torch.zeros(1, dtype=torch.int32)
        torch.testing.assert_close(torch.compile(function, backend="eager", fullgraph=True)(*inputs), function(*inputs))
    """
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stderr[-3000:]


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(**tensors)


@pytest.mark.parametrize("name", NAMES)
def test_export_and_opcheck(device, name):
    function, tensors = case(device, name, 2)
    program = torch.export.export(Wrapped(function), (copies(tensors),), strict=False).module()
    assert_agrees(lambda **tensors: program(tensors), function, tensors)
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            calls.extend([(operator, arguments)] if operator.namespace == "warploom" else [])
            return operator(*arguments, **options or {})

    with Recorder():
        program(copies(tensors))
    ((operator, arguments),) = calls
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("name", "wanting"), [("every option", "sinks"), ("fused", "gain"), ("rope", "x")])
def test_inference_needs_no_no_grad_and_backward_raises(device, compiles, name, wanting):
    function, tensors = case(device, name, 2)
    expected, parameter = function(**copies(tensors)), torch.nn.Parameter(tensors[wanting].clone())
    function = torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function
    got = function(**copies(tensors) | {wanting: parameter})
    torch.testing.assert_close(got, expected)
    with pytest.raises(RuntimeError, match="have no gradient"):
        (tree_leaves(got)[-1].sum() + parameter.sum()).backward()


@pytest.mark.parametrize("name", ["fused", "append"])
def test_pages_take_values_without_history_and_count_as_changed(device, name):
    function, tensors = case(device, name, 2)
    tensors["k"] = tensors["k"].clone().requires_grad_()
    for _ in range(2):
        saved = [(tensors[pages] * tensors["k"].sum()).sum() for pages in ("k_pages", "v_pages")]
        function(**tensors)
        assert not tensors["k_pages"].requires_grad
        for loss in saved:
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()


@pytest.mark.parametrize("name", NAMES)
def test_the_references_read_no_value_on_the_host_but_to_refuse_it(name, unrefused, monkeypatch):
    monkeypatch.setattr("warploom.ops.dispatch.intercepted", lambda _: False)  # or the mode sees only the operator
    monkeypatch.setattr("warploom.runtime.alarm.Alarm.sound_if", lambda *_: None)

    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            assert not {torch.Tag.data_dependent_output} & {*operator.tags}, operator
            assert not any(t.dtype == torch.bool for t in tree_leaves(arguments[1:2]) if "index" in str(operator))
            seen.append(operator)
            return operator(*arguments, **options or {})

    (function, tensors), seen = case("cpu", name, 3), []
    with NoReads():
        function(**tensors)
    assert len(seen) > 10


def collected(function, *, every_size):
    with dry_run(H100, every_size=every_size) as kernels:
        function()
    return kernels


@pytest.mark.parametrize("ratio", [1, 4, 8, 71])
def test_one_dry_run_covers_every_length(ratio):
    def attend(queries, keys):
        wl.attention(*dense("meta", queries, keys, ratio=ratio), causal=True)

    def sweep():
        for queries in 1, 2, 3, 8, 9, 64, 65, 256, 257, 5000:
            for keys in 2, 511, 512, 70000:
                attend(queries, keys)

    ahead = collected(lambda: attend(7, 7), every_size=True)
    assert collected(sweep, every_size=False) == ahead
    assert len(ahead) <= 4


def test_one_dry_run_covers_every_packed_batch():
    def attend(*counts):
        options = {"qk_norm": rms_pair("meta", 64), "rope": rope("meta", 9, 64)}
        wl.paged_attention(**paged("meta", counts, counts, append=True), **options)

    ahead = collected(lambda: attend(2, 1), every_size=True)
    assert collected(lambda: [attend(*[n] * 3) for n in (1, 40, 3000)], every_size=False) == ahead


@pytest.mark.parametrize(
    ("name", "shape"),
    [("prefill", (2, 4, 2, 37, 64)), ("paged_decode", (2, 4, 2, 37, 64)), ("paged_skew", (3, 4, 2, 99, 7, 64)),
     ("latent_decode", (2, 4, 37))],
)  # fmt: skip
def test_each_benchmark_computes_what_its_peers_do(device, name, shape):
    for entry in suite.select([name], [shape]):
        race = entry.build(suite.Random(torch.bfloat16, device), *shape)
        inputs = race.inputs()
        error, allowed = runner.check(race, inputs)
        assert error <= allowed < 0.1
        if "flash2" in race.peers:
            torch.testing.assert_close(race.peers["flash2"](*inputs), race.ours(*inputs), atol=2 * allowed, rtol=0)
