"""The collectives compile for sm_90a with no spill, stack frame or warning, and NVLS is what it should be."""

import functools
import re
import subprocess
from importlib.metadata import files

import pytest
from comm_cases import BF16, F16, F32

from warploom.comm.call import Call
from warploom.comm.kernels import plan
from warploom.comm.kernels.workspace import DEFAULT_BYTES, Workspace
from warploom.runtime.compiler import compile_kernel

# Every kernel, at 8 ranks if it holds a vector of each in registers, and every dtype and count of ranks somewhere.
NVLS = [("nvls", BF16, 8), ("nvls", F16, 4), ("nvls", F32, 3)]
SAMPLE = [
    *NVLS,
    ("one_shot", BF16, 8),
    ("one_shot", F32, 2),
    ("two_shot", F16, 8),
    ("ring", BF16, 5),
    ("ring", F32, 2),
    ("reduce_scatter", F16, 7),
    ("amax", F16, 2),
    ("gather", None, 3),
    ("broadcast", None, 8),
    ("barrier", None, 6),
]


@functools.cache
def compiled(name, dtype, ranks):
    context = plan.CommContext(Workspace(DEFAULT_BYTES, ranks), 132)
    return compile_kernel(plan._launch(name, Call("barrier", dtype or BF16), 1, plan.Layouts(), context).kernel)


@pytest.mark.parametrize(("name", "dtype", "ranks"), SAMPLE, ids=str)
def test_compiles_cleanly(name, dtype, ranks):
    result = compiled(name, dtype, ranks)
    assert "registers" in result.log, "ptxas's report is missing, so nothing was checked"
    assert not result.defects and "warning" not in result.log


@pytest.mark.parametrize(("name", "dtype", "ranks"), NVLS, ids=str)
def test_the_switch_adds_in_fp32(tmp_path, name, dtype, ranks):
    (nvdisasm,) = (file.locate() for file in files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm")
    (cubin := tmp_path / "nvls.cubin").write_bytes(compiled(name, dtype, ranks).cubin)
    sass = subprocess.run([nvdisasm, "-c", cubin], capture_output=True, text=True, check=True).stdout
    sums = list(re.finditer(r"LDGMC\S+", sass))
    expected = {BF16: "F32ADD.BF16x8", F16: "F32ADD.F16x8", F32: "ADD.F32x4"}[dtype]
    assert {each[0] for each in sums} == {f"LDGMC.E.{expected}.RN.STRONG.SYS"}
    # The proxy fences, and between them the multicast stores, which look like any other.
    before, after = sass[: sums[0].start()], sass[sums[-1].end() :].partition("BAR.RED")[0]
    assert "MEMBAR.SC.SYS" in before.rpartition("BAR.RED")[2]
    assert re.search(r"STG\.E\.128\.STRONG\.SYS.*MEMBAR\.SC\.SYS", after, re.DOTALL)
