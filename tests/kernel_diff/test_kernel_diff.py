"""scripts/compare-kernels fails on a planted change, and passes a renaming."""

import shutil

import pytest
from kernel_compare import ROOT, machine_code, main, renumbered

from warploom.runtime.compiler import Kernel, compile_kernel

HEADER, PLAN = "ops/checksum/kernel.cuh", "ops/checksum/api.py"


@pytest.fixture
def compare(tmp_path, capsys):
    """With a copy of the source in which these (file, old, new) are replaced. Gives the exit status and the output."""

    def compare(*edits):
        package = shutil.copytree(ROOT / "src/warploom", tmp_path / "base/src/warploom")
        for name, old, new in edits:
            text = (package / name).read_text()
            assert old in text
            (package / name).write_text(text.replace(old, new))
        return main([str(tmp_path / "base"), "checksum", "--cache", str(tmp_path / "cache")]), capsys.readouterr().out

    return compare


def test_renaming_and_an_unused_constant_pass(compare, tmp_path):
    renamed = [(name, "add_words", "sum_words") for name in (HEADER, PLAN)]
    status, output = compare(*renamed, (HEADER, "BATCH = 4", "BATCH = 4, UNUSED = 7"), (HEADER, "BATCH", "IN_FLIGHT"))
    assert status == 0 and "0 of 1 calls differ" in output
    assert len({path.read_bytes() for path in tmp_path.glob("cache/*.cubin")}) == 2


def test_a_changed_instruction_grid_and_slot_are_each_named(compare):
    status, output = compare(
        (HEADER, "if (sum) atomicAdd", "if (sum) atomicXor"),
        (PLAN, "BLOCKS_PER_SM = 512, 2", "BLOCKS_PER_SM = 512, 1"),
        (PLAN, "first=Integer(FIRST)", "first=Integer(COUNT)"),
    )
    assert status == 1 and output.startswith("checksum: words")
    assert "grid: 132 -> 264" in output and "slot at 16: ['Integer', 1] -> ['Integer', 2]" in output
    assert "registers" in output and "spill" in output
    assert any(line.strip().startswith("-") and ".XOR" in line for line in output.splitlines())


def test_renumbering_keeps_apart_what_was_apart():
    def launch(x, out, tiled):
        blanks = ["Address", "f16", x, 0], ["Integer", out], ["TensorMap", [tiled, [8, 8]], 8], ["Number", 1]
        return renumbered([{f"slot at {at}": blank for at, blank in enumerate(blanks)}])

    assert launch(0, 3, 0) == launch(2, 7, 2) != launch(2, 7, 7)


def test_a_revision_that_does_not_exist_is_refused(tmp_path, capsys):
    assert main([str(tmp_path / "absent"), "--cache", str(tmp_path)]) == 2
    assert "neither a revision nor" in capsys.readouterr().err


@pytest.mark.parametrize("space", ["constexpr", "__constant__"])
def test_a_table_counts_as_machine_code(space):
    source = '%s int TABLE[] = {1, 5, 9, %d}; extern "C" __global__ void look_up(int* p) { *p = TABLE[*p]; }'
    first, second = (machine_code(compile_kernel(Kernel("look_up", source % (space, last))).cubin) for last in (3, 4))
    assert first != second
