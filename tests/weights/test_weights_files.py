"""wl.save_weights and wl.load_weights."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_leaves
from weights_oracle import FORMS, FP8, VARIANTS, make

import warploom as wl

# Written by the first release of each version, from `frozen_weights` and `frozen_weights_2`. Never write them again.
FROZEN = Path(__file__).parents[1] / "released/weights.safetensors"
FROZEN_2 = FROZEN.with_stem("weights_2")


def frozen_weights():
    """Each weight, with what it stands for."""
    values = (torch.arange(130 * 20).view(130, 20) * 7 % 15 - 7).float()
    row_scales, block_scales = torch.arange(1, 131) / 8, torch.tensor([[1.5], [0.25]])
    by_row = values * row_scales[:, None]
    two_four = values[:6].half() * (torch.arange(20) % 4 % 3 == 0)
    blocks = torch.zeros(100, 200, dtype=torch.bfloat16)
    blocks[:, 130:150] = values[:100]
    experts = values.view(2, 65, 20).to(FP8), row_scales.view(2, 65)
    return {
        "w8a16": (wl.QuantizedWeight(values.char(), row_scales, "w8a16"), by_row),
        "w8a8": (wl.QuantizedWeight(values[:6].char(), row_scales[:6], "w8a8"), by_row[:6]),
        "experts": (wl.QuantizedWeight(*experts, "fp8"), by_row.view(2, 65, 20)),
        "fp8_blocks": (
            wl.QuantizedWeight(values.to(FP8), block_scales, "fp8", block=(128, 128)),
            torch.cat([values[:128] * 1.5, values[128:] * 0.25]),
        ),
        "two_four": (wl.sparsify(two_four, "2:4"), two_four),
        "blocks": (wl.sparsify(blocks, (16, 16)), blocks),
        "bias": (row_scales, row_scales),
    }


def frozen_weights_2():
    """The formats that version 2 added."""
    values = (torch.arange(20 * 72).view(20, 72) * 7 // 3 % 16).byte()
    scales, zeros, columns = torch.arange(1, 61).view(20, 3) / 8, values[:, 1:4], torch.arange(72)
    runs, shuffled = columns // 32, columns % 3
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    experts = values.view(2, 10, 72), scales[:, :1].half().view(2, 10, 1)
    return {
        "zeros": (
            wl.QuantizedWeight(values, scales.bfloat16(), "w4a16", group=32, zeros=zeros),
            (values.float() - zeros[:, runs]) * scales[:, runs],
        ),
        "ordered": (
            wl.QuantizedWeight(values, scales, "w4a16", group=32, g_idx=shuffled),
            (values - 8.0) * scales[:, shuffled],
        ),
        "experts": (wl.QuantizedWeight(*experts, "w4a16", group=-1), (experts[0] - 8.0) * experts[1]),
        "mxfp4": (wl.QuantizedWeight(values, zeros + 127, "mxfp4"), e2m1[values.long()] * 2 ** zeros[:, runs].long()),
        "e4m3": (wl.QuantizedWeight(values.to(FP8), scales[:, 0], "w8a16"), values * scales[:, :1]),
        "bias": (scales, scales),
    }


def same(a, b):
    pairs = zip(tree_leaves(a), tree_leaves(b), strict=True)
    return repr(a) == repr(b) and all(s.dtype == t.dtype and torch.equal(s.float(), t.float()) for s, t in pairs)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model é.safetensors"


def refusal(path):
    with pytest.raises(ValueError) as error:
        wl.load_weights(path)
    assert str(path) in str(error.value)
    return str(error.value)


def test_every_form_survives(device, path):
    tied = torch.randn(4, 6, device=device)
    weights = {form: make(form, 264, 200, device).weight for form in (*FORMS, *VARIANTS)}
    weights |= {"again": weights["fp8"], "empty": make("block_sparse", 0, 8, device).weight}
    weights |= {"a": tied, "tied": tied, "part": tied[1], "view": tied.T, "step": torch.tensor(3, device=device)}
    wl.save_weights(weights, path)
    loaded = wl.load_weights(str(path), device=device)
    path.write_bytes(bytes(path.stat().st_size))  # what is loaded must not be the file's own memory
    assert loaded.keys() == weights.keys()
    assert all(same(loaded[name], weight) for name, weight in weights.items())


def test_a_file_has_the_oldest_version_that_can_hold_it(path):
    """A reader of version 1 refuses a later one by its number."""
    for form in *FORMS, "mxfp4", "w8a16_fp8":
        wl.save_weights({"old": make("fp8", 8, 8, "cpu").weight, "other": make(form, 8, 8, "cpu").weight}, path)
        with safe_open(path, "pt") as file:
            assert file.metadata()["warploom_format"] == ("2" if "4" in form or form == "w8a16_fp8" else "1")


@pytest.mark.parametrize(("file", "contents"), [(FROZEN, frozen_weights), (FROZEN_2, frozen_weights_2)], ids=["1", "2"])
def test_a_released_file_keeps_its_meaning(file, contents):
    loaded, frozen = wl.load_weights(file), contents()
    assert loaded.keys() == frozen.keys() and torch.equal(loaded["bias"], frozen.pop("bias")[1])
    for name, (weight, dense) in frozen.items():
        got = loaded[name]
        assert repr(got) == repr(weight)
        assert torch.equal(got.dequantize() if isinstance(got, wl.QuantizedWeight) else got.to_dense(), dense)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_refused(path, length):
    path.write_bytes(FROZEN.read_bytes()[:length])
    assert "truncated" in refusal(path)


def test_a_foreign_file_is_refused(path):
    torch.save({"a": torch.ones(3)}, path)
    assert "not a safetensors file" in refusal(path)
    save_file({"a": torch.ones(3)}, path)
    assert "not written by wl.save_weights" in refusal(path)
    for missing in path.with_name("none"), path.parent:
        with pytest.raises(OSError, match=missing.name):
            wl.load_weights(missing)


def rewrite(path, change):
    wl.save_weights({form: make(form, 520, 200, "cpu").weight for form in (*FORMS, "mxfp4")}, path)
    with safe_open(path, "pt") as file:
        header = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    forms = json.loads(header.pop("warploom_weights"))
    change(tensors, forms, header)
    save_file(tensors, path, {"warploom_weights": json.dumps(forms)} | header)


def put(name, index, value):
    return lambda tensors, *_: tensors[name].__setitem__(index, value)


def swap(name, function):
    return lambda tensors, *_: tensors.update({name: function(tensors[name]).contiguous()})


def entry(name, **fields):
    return lambda _, forms, __: forms[name].update(fields)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda *parts: parts[2].update(warploom_format="3"), "format version 3, and this warploom reads up to 2"),
        (lambda *parts: parts[2].update(warploom_weights="{"), "list of weights is damaged"),
        (entry("fp8", form="int4"), "list of weights is damaged"),
        (entry("two_four", shape=[520, -1]), "list of weights is damaged"),
        (entry("two_four", shape=[520]), "a weight of shape [520], which 2:4 cannot hold"),
        (entry("two_four", shape=[520, 300]), "data has shape [520, 128], but must be [520, 192]"),
        (entry("block_sparse", shape=[900, 200]), "runs has shape [5, 4], but must be [8, 4]"),
        (entry("block_sparse", shape=[520, 100]), "but must be from 0 to 1"),
        (entry("w8a8", shape=[520, 208]), "data has shape [520, 200]"),
        (entry("fp8_blocks", block_scales=False), "scales has shape [5, 2]"),
        (lambda tensors, *_: tensors.pop("w8a16.scales"), "lacks the tensor 'w8a16.scales'"),
        (lambda tensors, *_: tensors.update(fp8=torch.ones(1)), "two weights named 'fp8'"),
        (swap("w8a16.scales", lambda t: t[:-1]), "'w8a16' is damaged: scales has shape [519]"),
        (put("fp8.scales", 7, 1.5), "do not match its checksum"),
        (swap("w8a8.data", lambda t: t.flip(0)), "do not match its checksum"),
        (entry("w8a8", form="w8a16"), "do not match its checksum"),
        (lambda tensors, *_: tensors.update(extra=torch.ones(1)), "must drop warploom_checksum"),
        (put("fp8.scales", 7, math.nan), "scales[7] is nan"),
        (entry("int4", group=16), "list of weights is damaged"),
        (entry("int4", group=64), "scales has shape [33, 32], but must be [33, 64]"),
        (entry("int4_ordered", shape=[520, 199]), "name each of the 199 columns once"),
        (entry("int4_ordered", shape=[520, 300]), "data has shape [33, 2048], but must be [33, 2560]"),
        (put("int4_ordered.order", 3, 200), "name each of the 200 columns once"),
        (put("int4_ordered.order", 255, 0), "name each of the 200 columns once"),
        (put("int4.zeros", (2, 5), 16), "zeros[2, 5] is 16"),
        (put("int4.scales", (32, 31), math.inf), "scales[32, 31] is inf"),
        (put("mxfp4.scales", (0, 1), 255), "scales[0, 1] is 255"),
        (put("two_four.data", (3, 127), math.inf), "data[3, 127] is inf"),
        (put("two_four.metadata", (1, 300, 2), 0x4454), "metadata[1, 300, 2] is 17492, which is not 2:4"),
        (swap("two_four.metadata", torch.Tensor.int), "metadata has dtype torch.int32"),
        (put("block_sparse.depths", 2, 4), "depths[2] is 4, but must be from 0 to 3"),
        (put("block_sparse.depths", 0, -1), "depths[0] is -1"),
        (swap("block_sparse.depths", torch.zeros_like), "out of order"),
        (swap("block_sparse.depths", torch.Tensor.long), "must be torch.int32"),
        (swap("block_sparse.data", lambda t: t[:-128]), "depths has shape"),
        *((put("block_sparse.runs", (1, i), v), "runs does not share") for i in range(4) for v in (-1, 2**31 - 1)),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_damaged_or_newer_file_is_refused_with_the_cause(path, change, cause):
    rewrite(path, change)
    assert cause in refusal(path)


def test_a_save_that_fails_leaves_the_old_file(path):
    one, weight = torch.ones(2, 4), wl.quantize(torch.ones(2, 4), "fp8")
    wl.save_weights({"old": one}, path)
    for weights, cause in [
        ([one], "must be a dict"),
        ({3: one}, "keys must be strings"),
        ({"a": 1.5}, r"weights\['a'\] must be a tensor"),
        ({"a": one.to_sparse()}, "must be a dense tensor"),
        ({"a": one.to(torch.complex128)}, r"weights\['a'\] has dtype torch.complex128"),
        ({"a": weight.to("meta")}, "no values to save"),
        ({"a": weight, "a.scales": one}, "'a.scales', a name that is taken"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            wl.save_weights(weights, path)
    for unwritable in path.parent, path.parent / "no" / "such", path / "below":
        with pytest.raises(OSError, match="cannot write"):
            wl.save_weights({"a": weight}, unwritable)
    assert list(wl.load_weights(path)) == ["old"] and list(path.parent.iterdir()) == [path]


def test_a_file_is_as_readable_as_any_that_its_owner_makes(path):
    (other := path.with_name("other")).touch()
    wl.save_weights({}, path)
    assert wl.load_weights(path) == {} and path.stat().st_mode == other.stat().st_mode
