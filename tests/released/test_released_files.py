"""Files that commit 4775c5e wrote, which every later release must open whole. Never write them again.

The weight file, the calibrated state dict and the tuner table are tested with their features.
"""

import json
from pathlib import Path

import pytest
from kernel_diff.kernel_corpus import plans_of
from tuning.tuning_helpers import LAYERS, own_settings  # noqa: F401

import warploom as wl
from warploom.cli import main

HERE = Path(__file__).parent


@pytest.mark.parametrize(("gpus", "microseconds"), [(8, [21.3196, 1412.2366]), (32, [57.9169, 2644.5942])])
def test_a_fitted_system_predicts_what_it_did(gpus, microseconds):
    system = str(HERE / "system.toml")
    found = [wl.planner.predict("all_reduce", size, system=system, gpus=gpus).microseconds for size in (2**12, 2**28)]
    assert found == pytest.approx(microseconds, abs=1e-4)


def test_a_bench_file_loses_nothing(capsys):
    assert main(["bench", "--load", str(HERE / "bench.json"), "--json"]) == 1  # one of its cases failed
    assert json.loads(capsys.readouterr().out) == json.loads((HERE / "bench.json").read_text())


@pytest.mark.filterwarnings("error:warploom ignores")
@pytest.mark.parametrize(
    ("layer", "sizes", "geometry"),
    [
        ("plain", (300, 512, 768), (12, 4, 288, 217216)),
        ("transposed residual", (16, 4096, 4096), (16, 4, 288, 229488)),
        ("swiglu", (300, 512, 768), (16, 6, 288, 213104)),
        ("unaligned", (16, 4096, 4096), (33, 3, 384, 229488)),
        ("blocks", (300, 512, 768), (25, 4, 288, 213072)),
    ],
)
def test_a_tuning_file_chooses_the_launch_that_it_did(layer, sizes, geometry):
    def launched():
        launch = plans_of(LAYERS[layer], *sizes)[0].launches[-1]
        return launch.clusters, launch.cluster_blocks, launch.threads, launch.shared_bytes

    assert launched() != geometry
    wl.configure(tuning=HERE / "tuning.json")
    assert launched() == geometry
