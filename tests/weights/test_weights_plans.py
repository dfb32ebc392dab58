"""What is planned for quantised and sparse weights, on any machine."""

import json

import pytest
from tuning.tuning_helpers import CARD, empty, own_settings, problem_of  # noqa: F401
from weights_oracle import make

import warploom as wl
from warploom.gemm.tuning.entry import Choice, Key
from warploom.runtime.plan import dry_run


def kernels(weight, every_size):
    with dry_run(CARD, every_size=every_size) as found:
        wl.linear(empty(300, 768), weight)
    return found


@pytest.mark.parametrize("every_size", [False, True])
def test_a_dense_products_tuning_does_not_reach_another_form(tmp_path, form, every_size):
    """The entry names a tile that other forms have too, with fewer stages than any would choose."""
    weights = empty(512, 768), make(form, 512, 768, "cpu").weight.to("meta")
    untuned, dense = [kernels(weight, every_size) for weight in weights], problem_of("plain", 300, 512, 768)
    choice = Choice(64, 128, 1, 1, 1, 1, False, 3, False, 1, 1, 1)
    entry = {"problem": Key.of(dense)._asdict(), "tiling": choice._asdict()}
    document = {"format": "warploom-tuning", "version": 1, "card": "h100-sxm", "sms": 132, "linear": [entry]}
    (tmp_path / "tuning-h100-sxm.json").write_text(json.dumps(document))
    wl.configure()
    assert kernels(weights[0], every_size) != untuned[0] and kernels(weights[1], every_size) == untuned[1]
