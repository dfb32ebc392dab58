"""What wl.compare counts as an error, and what as padding."""

import copy
import math

import pytest
import torch
from model_zoo import build, example
from torch import nn

import warploom as wl
from warploom.attributes import temporarily
from warploom.patching.accuracy import float_tensors, largest_error, padded_positions, run_apart, without_padding

pytestmark = pytest.mark.usefixtures("graphs")


LEFT = torch.tensor([[0, 0, 0, 1, 1, 1, 1], [1] * 7])


@pytest.mark.parametrize("form", ["keyword", "positional", "4-D", "last logits", "hidden states", "tuple"])
def test_compare_does_not_count_padding(form):
    model = build("gemma2", num_hidden_layers=1, attn_implementation="eager")
    stock = copy.deepcopy(model)
    wl.optimize(model)
    ids, real, mask = example("gemma2")["input_ids"], LEFT.bool(), LEFT
    if form == "4-D":
        hidden = ~(real[:, None, None] & torch.ones(7, 7).tril().bool())
        mask = hidden.bfloat16() * torch.finfo(torch.bfloat16).min
    options = {
        "last logits": {"logits_to_keep": 5},
        "hidden states": {"output_hidden_states": True},
        "tuple": {"return_dict": False},
    }.get(form, {})
    args, kwargs = ((ids, mask), options) if form == "positional" else ((ids,), options | {"attention_mask": mask})
    with torch.compiler.set_stance("force_eager"):
        result = wl.compare(model, *args, **kwargs)
        outputs = [net(*args, **kwargs) for net in (model, stock, copy.deepcopy(stock).float())]
    ours, theirs, exact = ([item[real[:, -item.shape[1] :]] for item in float_tensors(out)] for out in outputs)
    assert (result.error, result.stock_error) == (largest_error(ours, exact), largest_error(theirs, exact))
    assert largest_error(outputs[0], outputs[2]) > 4 * result.error


def counted(model, *args, **kwargs):
    """How many values of each output are not padding."""
    output = model(*args, **kwargs)
    positions = padded_positions(output, lambda args, kwargs: model(*args, **kwargs), model, args, kwargs)
    return [int(item.sum()) for item in without_padding(list(map(torch.ones_like, float_tensors(output))), positions)]


class Outputs(nn.Module):
    """Every axis but the batch is as long as the mask."""

    def forward(self, x, attention_mask=None, src_key_padding_mask=None):
        pooled, leaky = x[:, -1], x.mean(1)
        return x, x[:, None].expand(-1, 7, -1, -1), x.flatten(0, 1), x[..., 0], pooled, leaky, pooled.diag_embed()


@pytest.mark.parametrize(
    "mask", [{"attention_mask": LEFT}, {"attention_mask": LEFT.log()}, {"src_key_padding_mask": LEFT == 0}]
)
def test_padding_is_found_in_each_kind_of_output_and_not_in_a_width(mask):
    assert counted(Outputs(), torch.randn(2, 7, 7), **mask) == [11 * 7, 11 * 49, 11 * 7, 11, 14, 14, 14 * 7]


def test_padding_is_found_where_the_mask_also_covers_a_cache():
    model, ids = build("llama", num_hidden_layers=1).float(), example("llama")["input_ids"]
    cache = model(ids[:, :2], LEFT[:, :2], use_cache=True).past_key_values
    model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"past_key_values": copy.deepcopy(cache)}), with_kwargs=True
    )
    assert counted(model, ids[:, 2:], LEFT) == [9 * model.config.vocab_size]


@pytest.mark.parametrize(("mask", "wanted"), [("attention_mask", [14, 11]), ("decoder_attention_mask", [11, 14])])
def test_each_side_has_its_own_padding(mask, wanted):
    model, ids = build("t5", num_layers=1).float(), torch.randint(2, 20, (2, 7))
    logits, states = counted(model, ids, decoder_input_ids=ids, return_dict=False, **{mask: LEFT})
    assert [logits / model.config.vocab_size, states / model.config.d_model] == wanted


def test_compare_skips_the_padding_that_torchs_encoder_fills_with_zeros():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 64, batch_first=True), 1).bfloat16()
    wl.optimize(model)
    result = wl.compare(model, torch.randn(2, 7, 64).bfloat16(), src_key_padding_mask=LEFT.flip(1) == 0)
    assert 0 < result.error < 0.1 and 0 < result.stock_error < 0.1


def test_the_fp32_run_ignores_precision_settings(device):
    model, x = nn.Linear(256, 256, device=device), torch.randn(256, 256, device=device)
    wanted, seen = model(x), []
    libraries = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
    model.register_forward_hook(lambda *_: seen.extend(library.fp32_precision for library in libraries))
    with temporarily(libraries[0], "fp32_precision", "tf32"), temporarily(libraries[1], "fp32_precision", "bf16"):
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(run_apart(model, (x,), {}, exact=True), wanted)
        assert seen == ["ieee", "ieee"] and [library.fp32_precision for library in libraries] == ["tf32", "bf16"]


def test_largest_error():
    a = torch.tensor([1.0, -math.inf])
    assert largest_error({"a": (a + 2, None, torch.arange(2))}, [a]) == 2
    assert largest_error(a * math.nan, a) == math.inf
    with pytest.raises(ValueError, match="shapes"):
        largest_error(a[:1], a)
    with pytest.raises(ValueError, match="no floating-point tensor"):
        largest_error(torch.arange(2), torch.arange(2))
