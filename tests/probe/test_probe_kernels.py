"""The probes' kernels compile cleanly, and hold the work that they claim to time. Needs no GPU."""

import math
import re
import subprocess
from collections import Counter
from importlib.metadata import files

import pytest
import torch

from warploom import pipeline as pl
from warploom.bench import Refusal
from warploom.bench.harness import plain_call
from warploom.gemm import candidates
from warploom.probe import NAMES
from warploom.probe.claims import launches, stages
from warploom.probe.measuring import checked_errors, meta
from warploom.probe.runner import load
from warploom.runtime.compiler import compile_kernel
from warploom.runtime.target import H100

# For each of a probe's first kernels, the fewest times that some instructions must appear.
WORK = {
    "barriers": [{"BAR.SYNC": 16}, {"SYNCS.ARRIVE": 16}, {"UCGABAR_ARV": 16}, {"UCGABAR_ARV": 16}, {"ATOM.E.ADD": 16}],
    "warp_sync": [{"NOP": 16}, {"WARPSYNC": 32}],
    "banks": [{"LDS": 16}],
    "coherence": [{"LDG.E.STRONG.SM": 2, "LDG.E.STRONG.GPU": 2}, {"ST.E.STRONG": 4, "LD.E.STRONG": 2}],
    "wmma_tiles": [{"HMMA": 64}] * 4,
    "peak": [
        *[{f"HMMA.16816.{sums}": 128, "LDGSTS": 12} for sums in ("F32", "F16")] * 2,
        *({f"HGMMA.64x256x16.{sums}": 4, "UTMALDG": 2} for sums in ("F32", "F16")),
    ],
}


def instructions(cubin, folder):
    (folder / "kernel.cubin").write_bytes(cubin)
    tool = next(file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    listing = subprocess.run([tool, "-c", folder / "kernel.cubin"], capture_output=True, text=True, check=True).stdout
    return Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*)", listing))


@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_compiles_and_keeps_its_work(name, tmp_path):
    compiled = [compile_kernel(kernel) for kernel in load(name).kernels(H100)]
    assert not [defect for each in compiled for defect in each.defects]
    for place, work in enumerate(WORK.get(name, ())):
        found = instructions(compiled[place].cubin, tmp_path)
        for start, fewest in work.items():
            assert sum(count for opcode, count in found.items() if opcode.startswith(start)) >= fewest, (place, start)


@pytest.mark.parametrize("shape", stages.GEMMS.values())
def test_a_gemm_has_the_stages_that_its_label_says(shape):
    tilings = stages.gemm_by_stages(plain_call(*shape, torch.float16, H100), H100)
    assert [candidates.stages_of(tiling.variant) for tiling in tilings.values()] == list(tilings)
    assert {2, 3, 4} <= tilings.keys()


@pytest.mark.parametrize("shape", stages.ATTENTIONS.values())
def test_attention_has_them_too_and_is_sound_at_each(shape):
    plans = stages.attention_by_stages(stages.attention_call(meta, *shape), H100)
    assert {1, 2} <= plans.keys()
    for depth, ((launch,), _) in plans.items():
        plan = launch.pipeline
        found = {buffer.name: plan.stages_of(buffer) for buffer in plan._flow.channel_of}
        assert (found["Keys"], found["Values"]) == (depth, max(depth, 2))
        assert plan.source() in launch.kernel.source and plan.shared_bytes == launch.shared_bytes
        assert all(pl.check(protocol).ok for protocol in plan.protocols())


def test_each_kind_of_launch_has_only_its_own_attribute(monkeypatch):
    monkeypatch.setattr(launches.driver, "_version", lambda: (13, 0))
    configs = launches.configurations(113, 0)
    kinds = {label: [each.id.name.split("_")[3] for each in config.attrs] for label, config in configs.items()}
    assert kinds == {"plain": [], "cluster": ["CLUSTER"], "cooperative": ["COOPERATIVE"], "dependent": ["PROGRAMMATIC"]}
    assert configs["cluster"].attrs[0].value.clusterDim.x == 2 and configs["cluster"].gridDimX == 112


@pytest.mark.parametrize("fault", [math.nan, 0.0])
def test_one_wrong_element_keeps_a_result_from_being_timed(fault):
    exact = torch.linspace(1, 2, 64 * 128).view(64, 128)
    result = exact.half()
    assert 0 < checked_errors("it", result, exact).max() < 1e-3
    result[40, 3] = fault
    with pytest.raises(Refusal, match="wrong result from it"):
        checked_errors("it", result, exact)
