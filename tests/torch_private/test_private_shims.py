"""What each shim assumes of PyTorch. Run this first on a new release."""

import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from warploom.attributes import temporarily
from warploom.torch_private import c10d, cuda, dispatcher, dynamo, dynamo_records, inductor, modules, tensors
from warploom.torch_private.dynamo_guards import Trace
from warploom.torch_private.shape_env import Questions

aten = torch.ops.aten


def test_only_their_own_modules_import_the_compilers():
    code = """
import importlib, pkgutil, sys, warploom.torch_private as package
for _, name, _ in pkgutil.iter_modules(package.__path__):
    if not name.startswith(("dynamo", "inductor")):
        importlib.import_module(f"{package.__name__}.{name}")
        assert not {"torch._dynamo", "torch._inductor.lowering"} & sys.modules.keys(), name
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)


def test_views_share_a_base_a_storage_and_a_version():
    x = torch.zeros(4)
    view, before = x[1:], tensors.version(x)
    view.add_(1)
    assert tensors.base(view) is tensors.base(x) is x and tensors.version(x) == before + 1
    assert tensors.shares_storage(view, x) and not tensors.shares_storage(x.clone(), x)


def test_an_address_is_marked_as_dynamo_marks_it():
    ours, theirs = torch.zeros(1), torch.zeros(1)
    tensors.mark_static_address(ours)
    torch._dynamo.mark_static_address(theirs)
    assert vars(ours) == vars(theirs)


def test_a_modules_tables_are_live():
    model = nn.Linear(1, 1)
    tables, model.child = modules.tables(model), nn.ReLU()
    model.register_buffer("count", torch.zeros(()))
    model.register_forward_hook(print)
    model.register_forward_pre_hook(repr)
    assert list(map(len, tables)) == [1, 2, 1, 1, 1] and modules.hooks(model) == [repr, print]
    with nn.modules.module.register_module_forward_hook(print):
        assert any(modules.GLOBAL_HOOK_TABLES)
    assert modules.uncompiled(torch.compile(model, backend="eager")) is modules.uncompiled(model) is model


def test_an_operators_schema():
    assert dispatcher.by_name(aten.add.Tensor, (1, 2), {"alpha": 3}) == {"self": 1, "other": 2, "alpha": 3}
    assert [dispatcher.written_parameters(op) for op in (aten.add_.Tensor, aten.add.Tensor)] == [["self"], []]
    assert dispatcher.aten_name(aten.add_.Tensor) == "add_" and dispatcher.aten_name(print) is None


def test_the_precision_of_fp32_matmuls():
    with temporarily(torch.backends.cuda.matmul, "fp32_precision", "tf32"):
        assert cuda.fp32_precision("cuda", "matmul") == "tf32"


@pytest.mark.gpu
def test_the_bare_cuda_calls():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        made = cuda.empty_strided((2, 3), (1, 2), torch.int8)
        assert cuda.current_raw_stream(cuda.current_device()) == stream.cuda_stream and not cuda.is_capturing()
    assert (made.device, made.stride(), made.dtype) == (stream.device, (1, 2), torch.int8)


def test_a_trace_gives_its_inputs_until_a_guard_fails():
    class Scaled:
        weight, options = torch.ones(2), {}

        def apply(self, x):
            try:
                return x * self.options["gain"]
            except KeyError:
                return x * self.weight

    for change in lambda: Scaled.options.update(gain=2), lambda: setattr(Scaled, "apply", print):
        Scaled.options.clear()
        trace = Trace(partial(lambda scaled, x: scaled.apply(x), Scaled()), (torch.ones(2),), {})
        assert any(item is Scaled.weight for item in trace.inputs())
        change()
        assert trace.inputs() is None


def test_a_threads_stance_and_the_count_of_graphs():
    def function(x):
        return x + 1

    compiled = torch.compile(function, backend="eager")
    with dynamo.thread_stance("force_eager"):
        compiled(torch.ones(1))
    assert dynamo.graph_count(function.__code__) == 0
    with dynamo.configured(recompile_limit=3):
        compiled(torch.ones(1))
        assert dynamo.config.recompile_limit == 3
    assert dynamo.graph_count(function.__code__) == 1


def test_a_record_lasts_until_any_write_and_dynamo_guards_it():
    def recalled(mask):
        known = dynamo_records.recall(mask)
        return mask + (0 if known is None else known[0])

    mask, compiled = torch.zeros(2), torch.compile(recalled, backend="eager", fullgraph=True)
    dynamo_records.remember(mask, (torch.tensor(5.0), True))
    assert dynamo_records.recall(mask) and compiled(mask)[0] == 5
    mask.numpy()[0] = 1
    assert not dynamo_records.recall(mask) and compiled(mask)[0] == 1


def test_a_rewrite_meets_the_aten_graph_before_inductor():
    def rewrite(module):
        (node,) = module.graph.find_nodes(op="call_function", target=aten.silu.default)
        node.target = aten.neg.default

    def backend(graph, inputs):
        return inductor.compile_rewritten(graph, inputs, inductor.settings(None, None), rewrite, [aten.silu.default])

    with inductor.interpreted():
        assert torch.compile(lambda x: nn.functional.silu(x), backend=backend)(torch.ones(1)) == -1
    assert inductor.settings("reduce-overhead", None)["triton.cudagraphs"]


def test_a_question_about_a_size_is_heard():
    questions, sizes = Questions(), []

    class Model(nn.Module):
        def forward(self, x):
            sizes.extend(x.shape)
            with questions.about([x]):
                return x + (1 if x.shape[0] > 1 else 2)

    free = dict.fromkeys(range(2), torch.export.Dim.AUTO)
    torch.export.export(Model(), (torch.ones(3, 4),), dynamic_shapes=(free,), strict=False)
    assert [questions.depend_on(size, 1, 100) for size in sizes] == [True, False]
    assert not questions.depend_on(sizes[0], 2, 100)


def test_a_wrapping_group_has_its_inner_groups_backends(monkeypatch):
    import warploom.integrations.distributed  # noqa: F401

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("warploom", store=dist.HashStore(), rank=0, world_size=1)
    try:
        inner, gathered = c10d.unwrapped(dist.group.WORLD), torch.zeros(2)
        backend = c10d.backends(inner)[torch.device("cpu")]
        assert backend.name() == "gloo" and c10d.timeout_of(backend).total_seconds() > 0
        assert dist.P2POp(dist.isend, gathered, 0).group is inner is not dist.group.WORLD
        dist.all_to_all_single(gathered, torch.ones(2))
        assert gathered.all()
    finally:
        dist.destroy_process_group()
