"""`warploom tune` from end to end on a pretended card, and once on a real one."""

import contextlib
import json
import os
import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import LlamaForCausalLM  # noqa: F401 (loaded before any test pretends that there is a GPU)
from tuning_helpers import CARD, LAYERS, call_of, own_settings, problem_of  # noqa: F401

import warploom as wl
from warploom.bench import autotune, harness, machine, models
from warploom.cli import main, model_kernels
from warploom.gemm import cost
from warploom.gemm.tuning import active, file
from warploom.gemm.tuning.entry import Choice, Key
from warploom.ops.linear.plan import describe_problem, plan_linear
from warploom.ops.linear.reference import reference
from warploom.runtime.launch import signature
from warploom.runtime.target import H100


class PretendedCard:
    """Stands in for CUDA's graphs and events and for the launcher. A call takes `slowness` times its prediction."""

    def __init__(self):
        self.now, self.capturing, self.calls, self.jitter = 0.0, None, {}, 0.0
        self.slowness, self.spoil, self.random = lambda choice: 1.0, lambda choice, out: None, random.Random(0)
        card = self

        class Graph:
            microseconds = 0.0

            def capture_begin(self, pool):
                card.capturing = self

            def capture_end(self):
                card.capturing = None

            def replay(self):
                card.now += self.microseconds * card.random.uniform(1 - card.jitter, 1 + card.jitter)

        class Event:
            def __init__(self, enable_timing):
                self.time = None

            def record(self):
                self.time = card.now

            def elapsed_time(self, end):
                return (end.time - self.time) / 1e3

        self.Graph, self.Event = Graph, Event

    def signature(self, tensors, key):
        addresses = signature(tensors, key)
        self.calls[addresses[0]] = next(call for call in self.made if call.x is tensors[0])
        return addresses

    def runner(self, planned, *_):
        problem, tiling = planned

        def run(addresses, numbers, out):
            call, choice = self.calls[addresses[0]], Choice.of(tiling)
            assert describe_problem(call) == problem and numbers == call.numbers()
            if self.capturing:
                self.capturing.microseconds += cost.predict(problem, tiling, CARD) * self.slowness(choice)
            else:
                self.spoil(choice, out.copy_(reference(call)))

        return SimpleNamespace(run=run)


@pytest.fixture
def card(monkeypatch):
    card, make = PretendedCard(), harness._random_call
    card.made = []
    replacements = {
        machine: {"current_target": lambda *_: CARD, "describe_machine": lambda: {"card": CARD.name}},
        autotune: {"precompile": lambda *_: None},
        harness: {
            "DEVICE": "cpu",
            "sets_to_rotate": lambda nbytes: 2,
            "Runner": card.runner,
            "signature": card.signature,
            "plan_tiling": lambda *planned: planned,
            "_random_call": lambda call: card.made.append(make(call)) or card.made[-1],
        },
        torch.cuda: {
            "CUDAGraph": card.Graph,
            "Event": card.Event,
            "stream": contextlib.nullcontext,
            "Stream": object,  # a class, since modules that are imported later have it in their annotations
            **dict.fromkeys(("graph_pool_handle", "synchronize", "empty_cache"), lambda: None),
        },
    }
    for module, names in replacements.items():
        for name, value in names.items():
            monkeypatch.setattr(module, name, value)
    return card


def run(capsys, *words, code=0):
    assert main(["tune", "--json", *words]) == code
    return json.loads(capsys.readouterr().out)


def favour_two_teams_and_few_stages(choice):
    return (0.6 if choice.teams == 2 else 1) * (0.9 if choice.stages <= 3 else 1)


def test_a_winner_is_found_saved_used_and_dropped_when_it_stops_winning(card, capsys):
    card.slowness = favour_two_teams_and_few_stages
    data = run(capsys, "--shape", "200x256x128")
    (result,) = data["results"]
    best = Choice(**result["best"]["tiling"])
    assert best.teams == 2 and best.stages <= 3 and result["saved"]
    assert data["mean_loss"] == pytest.approx(result["untuned"]["microseconds"] / result["best"]["microseconds"] - 1)
    assert data["mean_prediction_error"] == pytest.approx(0, abs=1e-6)
    assert len(result["candidates"]) > autotune.FEWEST and all(each["microseconds"] for each in result["candidates"])
    wl.configure()
    assert Choice.of(active.tuned_tiling(problem_of("plain", 200, 256, 128), CARD)) == best

    run(capsys, "--shape", "300x256x128")
    card.slowness = lambda choice: 1 if choice == Choice(**result["untuned"]["tiling"]) else 2
    assert run(capsys, "--shape", "200x256x128")["saved"] == 0
    assert [key.m for key in file.read(active.path_for(CARD), CARD)] == [300]


def test_noise_alone_saves_nothing(card, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(cost, "predict", lambda *_: 2500.0)
    monkeypatch.setattr(cost, "choose", cost.choose.__wrapped__)
    card.jitter = 0.04
    data = run(capsys, *(f"--shape={m}x128x64" for m in (100, 200, 300)))
    assert data["mean_loss"] > 0 and data["saved"] == 0 and not list(tmp_path.iterdir())


def refuse_to_launch(out):
    raise RuntimeError("could not launch")


@pytest.mark.parametrize(
    ("spoil", "fault"), [(lambda out: out[-1, -1].add_(0.5), "wrong result"), (refuse_to_launch, "could not launch")]
)
def test_a_candidate_that_fails_is_reported_and_never_wins(card, capsys, spoil, fault):
    card.slowness, card.spoil = favour_two_teams_and_few_stages, lambda choice, out: choice.teams == 2 and spoil(out)
    (result,) = run(capsys, "--shape", "200x256x128", code=1)["results"]
    assert result["best"]["tiling"]["teams"] == 1
    assert {each["fault"] for each in result["candidates"] if each["tiling"]["teams"] == 2} == {fault}


def test_a_problem_that_fails_does_not_cost_the_others(card, capsys, tmp_path):
    card.slowness, card.spoil = favour_two_teams_and_few_stages, lambda choice, out: len(out) == 3 and out.zero_()
    output = tmp_path / "new" / "mine.json"
    assert main(["tune", "--shape", "3x64x64", "--shape", "200x256x128", "--output", str(output)]) == 1
    out = capsys.readouterr().out
    assert "3x64x64 failed" in out and "Saved 1 of 2" in out and f"WARPLOOM_TUNING={output}" in out


def test_a_file_that_is_damaged_during_the_sweep_is_left_alone(card, capsys):
    card.slowness, card.spoil = favour_two_teams_and_few_stages, lambda *_: active.path_for(CARD).write_text("{")
    data = run(capsys, "--shape", "200x256x128", code=1)
    assert "not JSON" in data["file_fault"] and data["saved"] == 0 and active.path_for(CARD).read_text() == "{"


@pytest.mark.parametrize("layer", LAYERS)
def test_every_kind_of_layer_can_be_swept(card, layer):
    sweeps = autotune.tune([call_of(layer, m, 136, 264) for m in (3, 40, 40)], CARD)
    assert [each.fault for each in sweeps] == [None, None]
    assert not any(candidate.fault for each in sweeps for candidate in each.candidates.values())


def test_a_models_layers_are_tuned_and_compile_then_covers_them(card, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(model_kernels, "BATCHES", model_kernels.BATCHES[-1:])  # axes of size 1 only add graphs to trace
    monkeypatch.setattr(model_kernels, "LENGTHS", model_kernels.LENGTHS[-1:])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=96, architectures=["LlamaForCausalLM"])
    config.save_pretrained(tmp_path / "model")
    card.slowness = lambda choice: 0.5 if choice.stages <= 3 else 1
    data = run(capsys, str(tmp_path / "model"), "--batch", "2", "--length", "50")
    problems = [result["problem"] for result in data["results"]]
    assert {problem["m"] for problem in problems} == {2, 100} and data["saved"] == len(problems)
    assert any(problem["gated"] and problem["norm"] == "rms" for problem in problems)

    wl.configure()
    calls = [call for call in card.made if Key.of(describe_problem(call)) in file.read(active.path_for(CARD), CARD)]
    needed = {launch.kernel for call in calls for launch in plan_linear(call, CARD).launches}
    assert needed and needed <= model_kernels.kernels_for(models.find(str(tmp_path / "model"), None), H100)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a MODEL"),
        (["--shape", "8x8x8", "--batch", "2"], "describe a MODEL"),
        (["--shape", "8x8x8", "--output", "notes.txt"], "will not overwrite"),
        (["--shape", "8x8x8", "--output", "."], "will not overwrite"),
        (["--shape", "8x8x8", "--output", "pipe"], "only a regular file"),
        (["--shape", "8x8x8", "--output", "notes.txt/mine.json"], "cannot write"),
        (["--shape", "9999999999x8x8"], "too large"),
        (["--shape", f"{2**63 - 1}x8x8"], "too large"),
    ],
)
def test_refusals(card, capsys, monkeypatch, tmp_path, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    os.mkfifo("pipe")
    assert main(["tune", *words]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and (tmp_path / "notes.txt").read_text() == "mine"


def test_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(machine, "why_no_kernels", lambda: "none in this test")
    assert main(["tune", "--shape", "8x8x8"]) == 2
    assert "needs a Hopper GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_on_a_gpu_a_saved_tiling_serves_later_calls(capsys, monkeypatch):
    monkeypatch.setattr(autotune.Sweep, "winner", property(lambda self: Choice.of(self.pending[-1])))
    data = run(capsys, "--shape", "5x1000x520", "--shape", "200x1000x520")
    assert data["saved"] == 2 and all(result["best"]["microseconds"] > 1 for result in data["results"])
    wl.configure(on_miss="raise", tuning=data["file"])
    x, weight = (torch.randint(-1, 2, (rows, 520), device="cuda").bfloat16() for rows in (200, 1000))
    for m in (5, 200):
        assert torch.equal(wl.linear(x[:m], weight), (x[:m].float() @ weight.float().T).bfloat16())
