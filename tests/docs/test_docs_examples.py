"""Runs every Python block of the manual. Those of one page share their names, run in order, and are given nothing."""

import contextlib
import gc
import os
import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from manual_models import save_models
from manual_pages import PAGES, blocks
from ranks import Ranks

import warploom as wl
from warploom.models.families import FAMILIES
from warploom.torch_private.inductor import interpreted

# These have no CPU form. All the other blocks run on the CPU, with ON_CPU's changes.
NEED_A_GPU = {
    "commands#green-contexts",
    "kernels#debugging-and-tracing",
    "multi-gpu#several-ranks-on-one-gpu",
    "serving#on-one-gpu",
}
NEED_A_SERVER = {"README#warploom"}  # the server's tests run it
ALSO_ON_A_GPU = {"README#use", "kernels#compiling-and-launching", "operators#operators"}
# These programs want a GPU for each rank, so they run only in their CPU form, as two processes over Gloo.
# Each has its sections, and the names that must end up equal on both ranks.
TORCHRUN_PROGRAMS = {
    "backend": ({"multi-gpu#the-torchdistributed-backend"}, ["x"]),
    "communicator": ({"multi-gpu#wlcommunicator", "multi-gpu#expert-parallelism"}, ["normed", "out"]),
    "engine": ({"serving#tensor-parallelism"}, ["result"]),
}
UNDER_TORCHRUN = {section for sections, _ in TORCHRUN_PROGRAMS.values() for section in sections}
ON_CPU = {'"cuda"': '"cpu"', ".cuda()": ".cpu()", '("nccl")': '("gloo")', "torch.cuda.set_device(": "("}

EXAMPLES = [block for page in PAGES for block in blocks(page, "python")]


def by_page(sections, *marks):
    chosen = {page: [each for each in EXAMPLES if each.page == page and each.section in sections] for page in PAGES}
    return [pytest.param(examples, id=page, marks=marks) for page, examples in chosen.items() if examples]


def run(examples, device):
    names = {}
    for block in examples:
        source = "\n" * block.line + block.source  # so that a traceback shows the page's own line
        for old, new in ON_CPU.items() if device == "cpu" else ():
            source = source.replace(old, new)
        exec(compile(source, PAGES[block.page], "exec"), names)
        results = {name: value for name, value in names.items() if isinstance(value, torch.Tensor)}
        assert not [name for name, value in results.items() if not value.float().isfinite().all()], block.section
    return names


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_models(made := tmp_path_factory.mktemp("examples"))
    return made


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with mock.patch.dict(FAMILIES):  # to which the recipe for a model family adds
        yield
    torch.compiler.reset()
    gc.collect()  # an example's engines and communicators must not be freed during another test's capture


def test_the_listed_sections_have_examples():
    assert {block.section for block in EXAMPLES} >= NEED_A_GPU | NEED_A_SERVER | ALSO_ON_A_GPU | UNDER_TORCHRUN


@pytest.mark.parametrize(
    "examples", by_page({block.section for block in EXAMPLES} - NEED_A_GPU - NEED_A_SERVER - UNDER_TORCHRUN)
)
def test_on_the_cpu(examples, capsys):
    if torch.cuda.is_available():
        pytest.skip("examples that find a GPU would use it")
    with interpreted():
        run(examples, "cpu")
    printed = capsys.readouterr().out
    if examples[0].page == "planning":
        assert printed == re.search(r"\)  # (.*\n)", examples[0].source)[1]
    if examples[0].page == "kernels":
        assert printed.startswith(blocks("kernels", "text")[0].source)


@pytest.mark.parametrize("examples", by_page(NEED_A_GPU | ALSO_ON_A_GPU, pytest.mark.gpu))
def test_on_a_gpu(examples):
    before = wl.stats()
    run(examples, "cuda")
    torch.cuda.synchronize()
    assert wl.stats().launches > before.launches and wl.stats().fallbacks == before.fallbacks


def as_a_rank(program, folder):
    sections, compared = TORCHRUN_PROGRAMS[program]
    store, rank = folder / f"{program}.store", int(os.environ["RANK"])
    join = partial(dist.init_process_group, init_method=f"file://{store}", rank=rank, world_size=2)
    with contextlib.chdir(folder), mock.patch.object(dist, "init_process_group", join):
        torch.manual_seed(0)
        names = run([block for block in EXAMPLES if block.section in sections], "cpu")
    if dist.is_initialized():
        dist.destroy_process_group()
    results = [names[name] for name in compared]
    return [result.tolist() if isinstance(result, torch.Tensor) else result.token_ids for result in results]


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, backend=None, env={"CUDA_VISIBLE_DEVICES": ""}) as started:
        yield started


@pytest.mark.parametrize("program", TORCHRUN_PROGRAMS)
def test_on_two_ranks(program, ranks, folder):
    first, second = ranks.run(as_a_rank, program, folder)
    assert all(first) and first == second
