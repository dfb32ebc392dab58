"""SmolLM2 in fp32 on the CPU: the same greedy tokens as Transformers, and what each scheme costs it."""

import pytest
import torch
import transformers
from engine_helpers import REAL, engine_for, ids, loaded, real_tokenizer, watch_requests, whole_prompt

from warploom.models.decoder import Decoder

STEM = "The old lighthouse keeper climbed the stairs every evening, lit the lamp and wrote in his book:"
TEXTS = [STEM + " Dear diary, the sea was calm", "Once upon a time, in a village by the sea, there", STEM, "Paris is"]
NEW = 10


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype=torch.float32)


@pytest.fixture(scope="module")
def wanted(model):
    given = real_tokenizer()(TEXTS, padding=True, padding_side="left", return_tensors="pt")
    out = model.generate(**given, max_new_tokens=NEW, do_sample=False, eos_token_id=None)
    return out[:, -NEW:].tolist()


@pytest.mark.parametrize("tight, reuse", [(False, False), (True, False), (True, True)])
def test_a_ragged_batch(model, wanted, tight, reuse):
    with engine_for(model, pages=4 if tight else 32, max_step_tokens=32, prefix_cache=reuse) as engine:
        states = watch_requests(engine)
        results = engine.generate(TEXTS, NEW, ignore_eos=True)
    assert ids(results) == wanted
    assert [result.text for result in results] == real_tokenizer().batch_decode(wanted, skip_special_tokens=True)
    assert any(state.finished.preemptions for state in states) == tight
    assert any(state.finished.reused_tokens for state in states) == reuse


@pytest.mark.parametrize("scheme, most", [("w8a16", 0.01), ("w8a8", 0.25), ("fp8", 0.1)])
@torch.no_grad()
def test_a_quantised_model_keeps_its_predictions(model, scheme, most):
    """Its activations have outliers of thousands, which single layers on random data lack.

    The mean divergence from the model's own predictions, in nats, is the share by which it would raise perplexity.
    """
    tokens = torch.tensor(real_tokenizer().encode(TEXTS[0] + ". " + TEXTS[1]))
    decoder = Decoder(loaded(model, scheme=scheme), 64)
    hidden = torch.empty(len(tokens), model.config.hidden_size)
    decoder(whole_prompt(decoder, tokens), hidden)
    found, exact = decoder.logits(hidden).log_softmax(-1), model(tokens[None]).logits[0].log_softmax(-1)
    assert 0 < torch.nn.functional.kl_div(found, exact, reduction="batchmean", log_target=True) < most
