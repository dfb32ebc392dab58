"""`warploom generate`."""

import copy
import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from engine_helpers import loaded, page_bytes, stock_tokens, tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from warploom.cli import REFUSED, generate as command, main
from warploom.cli.generate import _limit
from warploom.cli.prompts import read_prompts
from warploom.engine import metrics
from warploom.engine.api import Engine
from warploom.runtime import target as device

TEMPLATE = "<s>{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ 'bot:' if add_generation_prompt }}"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A tiny model with a token for each byte."""
    letters = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", chat_template=TEMPLATE)
    folder, model = tmp_path_factory.mktemp("model"), tiny(vocab_size=len(letters))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return SimpleNamespace(folder=str(folder), model=model, tokenizer=tokenizer)


@pytest.fixture
def generate(saved, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # the answers are compared in fp32

    def run(*words, folder=saved.folder):
        return main(["generate", str(folder), "--max-new-tokens", "9", *map(str, words)]), *capsys.readouterr()

    return run


def answer(saved, text):
    tokens = stock_tokens(saved.model, saved.tokenizer.encode(text), 9)  # with one BOS
    return saved.tokenizer.decode(tokens, skip_special_tokens=True)


def test_stdout_is_the_answer_to_the_chat_template(saved, generate):
    code, out, err = generate("--system", "be brief", "--prompt", "[b]{{ 1 + 1 }}")
    assert (code, out) == (0, answer(saved, "system:be brief;user:[b]{{ 1 + 1 }};bot:") + "\n")
    assert "9 tokens in" in err and "tokens/s" in err


def test_a_template_that_only_the_processor_has_is_used(saved, generate, tmp_path):
    shutil.copytree(saved.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert generate("--prompt", "hi", folder=tmp_path)[1] == answer(saved, "user:hi;bot:") + "\n"


def test_a_scheme_and_a_dtype_reach_the_engine(saved, generate):
    code, out, _ = generate("--prompt", "hello", "--raw", "--quantize", "fp8", "--dtype", "bf16", "--json")
    data = json.loads(out)
    assert (code, data["quantize"], data["dtype"]) == (0, "fp8", "bfloat16")
    with Engine(copy.deepcopy(saved.model).bfloat16(), quantize="fp8", max_batch=1) as engine:
        assert data["results"][0]["token_ids"] == engine.generate([saved.tokenizer.encode("hello")], 9)[0].token_ids


def test_a_file_of_prompts(saved, generate, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("one\ntwo two\n")
    answers = [answer(saved, "one"), answer(saved, "two two")]
    assert generate("--raw", "--prompts", path)[1] == "> one\n{}\n\n> two two\n{}\n".format(*answers)
    data = json.loads(generate("--raw", "--prompts", path, "--json")[1])
    assert [(each["text"], each["prompt_tokens"]) for each in data["results"]] == list(
        zip(answers, (4, 8), strict=True)
    )
    assert data["tokens"] == 18 and data["tokens_per_second"] > 0 and data["limit_tokens_per_second"] is None


def test_the_clock_starts_at_the_first_token_though_prompts_are_still_being_submitted(generate, monkeypatch):
    submit, ticks = Engine.submit, itertools.count(1)
    monkeypatch.setattr(Engine, "submit", lambda *given, **options: (r := submit(*given, **options), r.result())[0])
    for module in command, metrics:
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=ticks.__next__))
    data = json.loads(generate("--prompt", "a", "--prompt", "b", "--json")[1])
    assert data["first_token_seconds"] < data["seconds"] / 2


def test_a_seed_repeats(generate):
    outs = [generate("--temperature", 1, "--top-p", 0.9, "--top-k", 50, "--seed", seed)[1] for seed in (1, 1, 2)]
    assert outs[0] == outs[1] != outs[2]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", "café\n2 + 2".encode()),
        ("a.txt", "\ufeffcafé\r\n\r\n  \r\n2 + 2\r\n".encode()),
        ("a", "café\r2 + 2\r".encode()),
        ("a.TXT", "café\r\n2 + 2\r\n".encode("utf-16")),
        ("a.txt", "\ufeffcafé\n\ufeff2 + 2".encode()),
        ("a.ndjson", '"café"\n"2 + 2"'.encode()),
        ("a.JSONL", '\ufeff{"prompt": "café", "id": 1}\r\n\r\n"2 + 2"'.encode()),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert [prompt.text for prompt in read_prompts(tmp_path / name)] == ["café", "2 + 2"]


def test_a_line_is_the_prompt_exactly(generate, tmp_path):
    lines = ["cafe\u0301", "5 \u2126 \uf900", "    return x\t ", "a\u2028b\x0cc\x85"]
    (path := tmp_path / "a.txt").write_text("\n".join(lines), encoding="utf-8")
    results = json.loads(generate("--raw", "--prompts", path, "--json")[1])["results"]
    assert [(each["prompt"], each["prompt_tokens"]) for each in results] == [(x, 1 + len(x.encode())) for x in lines]


def test_a_records_keys_act_as_the_options_do_and_outrank_them(generate, tmp_path):
    def results(*words):
        found = json.loads(generate("--json", "--temperature", 1, "--seed", 1, "--system", "all", *words)[1])["results"]
        return [(each["id"], each["token_ids"], each["text"]) for each in found]

    ((_, *plain),) = results("--prompt", "a")
    stop = next(letter for letter in plain[1] if letter.isalnum())
    own = {"system": "mine", "max_new_tokens": 2, "temperature": 0, "top_k": 2, "top_p": 0.1, "seed": 2, "stop": stop}
    own["repetition_penalty"] = 0.01
    records = [{"id": key, "prompt": "a", key: value} for key, value in own.items()]
    records.append({"id": [7], "prompt": "a", **dict.fromkeys(own)})
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    *found, with_nulls = results("--prompts", path)
    assert with_nulls == ([7], *plain)
    for key, *result in found:
        ((_, *wanted),) = results("--prompt", "a", "--" + key.replace("_", "-"), own[key])
        assert result == wanted != plain


def test_a_chat_format_that_is_code_and_no_template_is_kept(saved, generate, monkeypatch):
    class LikeMistralCommon(transformers.PreTrainedTokenizerFast):
        def apply_chat_template(self, conversation, add_generation_prompt, return_dict):
            return self.encode(f"[INST]{conversation[0]['content']}[/INST]")

    tokenizer = LikeMistralCommon(tokenizer_object=saved.tokenizer.backend_tokenizer, bos_token="<s>")
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda *_, **__: tokenizer)
    assert generate("--prompt", "hi")[1] == answer(saved, "[INST]hi[/INST]") + "\n"


@pytest.fixture
def with_settings(saved, tmp_path):
    def write(**keys):
        shutil.copytree(saved.folder, tmp_path, dirs_exist_ok=True)
        (tmp_path / "generation_config.json").write_text(json.dumps(keys))
        return tmp_path

    return write


def test_options_left_out_are_the_checkpoints(generate, with_settings):
    folder = with_settings(do_sample=True, temperature=2.0, top_p=0.9, repetition_penalty=0.5)
    sampled = generate("--seed", 1, "--temperature", 2, "--top-p", 0.9, "--repetition-penalty", 0.5)[1]
    greedy = generate("--temperature", 0, "--without", "repetition-penalty", folder=folder)[1]
    assert generate("--seed", 1, folder=folder)[1] == sampled != greedy == generate()[1]


def test_the_checkpoints_length_holds(generate, with_settings, capsys):
    assert main(["generate", str(with_settings(max_new_tokens=3)), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens"] == 3


def test_an_option_that_the_engine_lacks_is_refused_until_turned_off(generate, with_settings):
    folder = with_settings(num_beams=4)
    code, _, err = generate(folder=folder)
    assert code == REFUSED and "pass --without num_beams" in err and "Loading" not in err
    assert generate("--without", "num_beams", folder=folder)[:2] == generate()[:2]
    assert generate(folder=with_settings(do_sample="yes"))[0] == REFUSED


def test_a_prompt_that_fails_costs_no_other_its_answer(saved, generate, with_settings):
    folder, model = with_settings(), copy.deepcopy(saved.model)
    model.model.embed_tokens.weight.data[saved.tokenizer.encode("~")[1]] = torch.inf
    model.save_pretrained(folder)
    words, good = ("--raw", "--prompt", "~", "--prompt", "hi"), answer(saved, "hi")
    code, out, err = generate(*words, folder=folder)
    assert (code, out) == (1, f"> ~\n\n\n> hi\n{good}\n") and "prompt 1 failed" in err
    failed, answered = json.loads(generate(*words, "--json", folder=folder)[1])["results"]
    assert (failed["finish_reason"], answered["text"]) == ("error", good) and "not finite" in failed["error"]
    code, _, err = generate("--prompt", "~", folder=folder)
    assert code == 1 and "No prompt was answered" in err


def test_raw_text_that_begins_with_bos_gets_no_other(saved, generate):
    assert generate("--raw", "--prompt", "<s>hi")[1] == answer(saved, "hi") + "\n"


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", b"\n \n", "holds no prompt"),
        ("a.txt", "café".encode("latin-1"), "not UTF-8"),
        ("a.txt", b"fine\n\n" + b"x" * 250, "line 3 of"),
        ("a.txt", "hello".encode("utf-16-le"), "holds a NUL"),
        ("a.txt", b'{"id": 1, "prompt": "hello"}', "ends in .jsonl"),
        ("a.rtf", rb"{\rtf1 hello}", "one prompt a line"),
        ("a.csv", b"prompt\nhello", "one prompt a line"),
        ("a.jsonl", b'"fine"\nhello', "is not JSON"),
        ("a.jsonl", b'{"text": "hello"}', '"prompt"'),
        ("a.jsonl", b'""', "is empty"),
        ("a.jsonl", b'{"prompt": "a", "max_tokens": 1}', "has the key 'max_tokens', but a record takes only"),
        ("a.jsonl", b'{"prompt": "a", "prompt": "b"}', "'prompt' more than once"),
        ("a.jsonl", b'{"prompt": "a", "id": NaN}', "is not JSON"),
        ("a.jsonl", b'{"prompt": "a", "system": 1}', '"system" that is not a string'),
        ("a.jsonl", b'{"prompt": "a", "system": "\\ud800"}', "not valid Unicode"),
        ("a.jsonl", b'{"prompt": "a", "top_p": "0.5"}', "a.jsonl: top_p must be a number"),
        ("a.jsonl", b'{"prompt": "a", "max_new_tokens": 1.5}', "a.jsonl: max_new_tokens"),
        ("a.jsonl", b'{"prompt": "a", "ignore_eos": "no"}', "a.jsonl: ignore_eos"),
    ],
)
def test_bad_files(name, content, message, generate, tmp_path):
    (tmp_path / name).write_bytes(content)
    code, out, err = generate("--prompts", tmp_path / name)
    assert (code, out) == (REFUSED, "") and message in err.splitlines()[-1] and "Loading" not in err


@pytest.mark.parametrize(
    "words",
    [
        ("--temperature", "-1"),
        ("--top-p", "2"),
        ("--seed", "-1"),
        ("--stop", ""),
        ("--stop", "<s>user"),
        ("--repetition-penalty", "0"),
        ("--top-k", "2", "--without", "top_k"),
    ],
)
def test_bad_options_are_refused_before_the_weights_load(words, generate):
    code, out, err = generate(*words)
    assert (code, out) == (REFUSED, "") and words[0][2:].replace("-", "_") in err and "Loading" not in err


def test_the_limit_counts_the_weights_once_a_step_and_each_tokens_keys(monkeypatch):
    model = tiny()
    whole = loaded(model)
    monkeypatch.setattr(type(whole), "device", torch.device("cuda", 0))
    monkeypatch.setattr(device, "describe", lambda index: device.H100)
    weights = sum(weight.nbytes for name, weight in model.named_parameters() if "layers" in name or "head" in name)
    results = [{"prompt_tokens": 10, "token_ids": [0] * 3}, {"prompt_tokens": 20, "token_ids": [0] * 2}]
    for batch, steps in (2, 2), (1, 3):
        read = steps * weights + (11 + 12 + 21) * page_bytes(model) / 16
        assert _limit(whole, results, batch) == pytest.approx(3 * device.H100.read_bandwidth / read)
