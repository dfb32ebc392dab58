"""How any command ends on bad input, on output that cannot be written, and on a bug."""

import json
import os
import resource
import subprocess
import sys

import pytest
import torch
import transformers

import warploom as wl
from warploom.bench.record import Result, Run
from warploom.cli import main, plan
from warploom.models.loader import open_source
from warploom.runtime.cache import CacheMiss

RUN = Run({"card": "é\ud800"}, [Result("gemm", "plain", [8, 8, 8], "bfloat16", "graph", {"warploom": 1, "peer": 2})])


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.json").write_text(json.dumps(RUN.as_dict()))
    rows = ["# Collective test starting: all_reduce_perf"]
    for size in (4**power for power in range(6, 15)):
        time = wl.planner.predict("all_reduce", size, system="h100-sxm", gpus=8).microseconds
        rate = size / time / 1e3
        rows.append(f"{size} {size // 4} float sum -1" + f" {time:.2f} {rate:.2f} {rate * 1.75:.2f} 0" * 2)
    (tmp_path / "run.log").write_text("\n".join(rows))


def run(words, variables=(), **options):
    """With the buffering that users have."""
    env = os.environ | {"PYTHONUNBUFFERED": ""} | dict(variables)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-B", "-m", "warploom", *words.split()], env=env, text=True, **options)


@pytest.mark.parametrize(
    "words",
    [
        "bench --load run.json --save kept.json",
        "bench --load run.json --chart kept.svg",
        "plan --gpus 16 --tuner kept.csv",
        "plan --gpus 16 --plugin kept.so",
        "plan --gpus 16 --chart kept.png",
        "fit run.log --out kept.toml",
        "fit run.log --out /dev/null --chart kept.pdf",
    ],
)
def test_a_full_disk_leaves_the_earlier_file(words, tmp_path):
    assert main(words.split()) == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    limit = len(before[tmp_path / words.split()[-1]]) // 2
    done = run(words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)))
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert "plugin" in words or f"cannot write {words.split()[-1]}: File too large" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_races_that_cannot_be_saved_are_still_shown(capsys):
    assert main(["bench", "--load", "run.json", "--save", "/dev/full", "--json"]) == 2
    out, err = capsys.readouterr()
    assert json.loads(out) == RUN.as_dict() and "cannot write /dev/full: No space left" in err


@pytest.mark.parametrize("words", ["plan --size 8", "plan --size 8 --json"])
def test_a_report_to_a_full_disk_or_a_closed_pipe(words):
    with open("/dev/full", "w") as full:
        done = run(words, stdout=full)
        assert (done.returncode, done.stderr) == (2, "warploom plan: No space left on device\n")
        assert run(words, stdout=full, stderr=full).returncode == 2
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = run(words, stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


def test_a_log_that_cannot_be_written_costs_no_result():
    with open("/dev/full", "w") as full:
        done = run("fit run.log --json", stderr=full)
    assert done.returncode == 0 and json.loads(done.stdout)["runs"][0]["gpus"] == 8


def test_text_that_the_terminal_cannot_show_is_escaped():
    done = run("bench --load run.json", {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and r"card \xe9\ud800" in done.stdout


def test_a_misspelt_setting_is_named():
    done = run("compile model", {"WARPLOOM_DISABLE": "linaer"})
    assert done.returncode == 2 and done.stderr.startswith("warploom compile: WARPLOOM_DISABLE names 'linaer'")


@pytest.mark.parametrize(
    ("words", "content", "cause"),
    [
        ("bench --load bad", "[" * 100_000, "bad: it is not JSON"),
        ("bench --load bad", json.dumps(RUN.as_dict()).replace('"flops": 0', f'"flops": {10**400}'), "flops is 1000"),
        ("bench --load bad", json.dumps(RUN.as_dict()).replace('"warploom": 1', '"warploom": 5e-324'), "microseconds"),
        ("plan --system bad", "a=" + "[" * 5000, "bad: this is not TOML"),
        ("plan --tuner loop", "", "cannot write loop: Too many levels"),
        ("fit loop --chart a.svg", "", "loop: Too many levels"),
        ("fit bad", "1024 256 float sum inf" + " 10.0 0.10 0.18 0" * 2, "bad, line 1"),
        ("fit absent", "", "absent: No such file"),
        ("plan ~no-such-user", "", "cannot read ~no-such-user"),
        ("generate model --prompts ~no-such-user", "", "~no-such-user: No such file"),
        ("try ~no-such-user", "", "~no-such-user is not a folder"),
    ],
    ids=range(11),
)
def test_a_bad_file_gets_one_line(words, content, cause, tmp_path, capsys):
    (tmp_path / "bad").write_text(content)
    os.symlink("loop", "loop")
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    ("words", "changes", "cause"),
    [
        (f"try model --batch {2**62}", {}, "cannot make inputs of batch"),
        ("try model", {"architectures": [None]}, "must be a list of class names"),
        ("compile model --cache kernels", {"hidden_act": "none such"}, "cannot build model from its config.json"),
    ],
)
def test_a_model_that_cannot_be_built_or_fed(words, changes, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("warploom.runtime.settings.settings.cache", None)  # so that it is put back
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=1))
    model.save_pretrained("model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert main(words.split()) == 2
    assert cause in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        *((kind, 2) for kind in (MemoryError, torch.OutOfMemoryError, CacheMiss, wl.FallbackError)),
        *((kind, 70) for kind in (RuntimeError, TypeError, KeyError)),
    ],
)
def test_only_a_bug_shows_a_traceback_and_none_looks_like_a_regression(kind, code, monkeypatch, capsys):
    def fail(_):
        raise kind("the cause")

    monkeypatch.setattr(plan, "run", fail)
    assert main(["plan"]) == code
    err = capsys.readouterr().err
    assert "the cause" in err and ("Traceback" in err) == (code == 70)


def test_a_name_that_is_not_utf8_can_be_charted(tmp_path):
    log = (tmp_path / "run.log").rename(os.fsdecode(b"caf\xe9.log"))
    assert main(["fit", str(log), "--chart", "fit.svg"]) == 0
    assert r"caf\udce9.log" in (tmp_path / "fit.svg").read_text(encoding="utf-8")


def test_a_config_that_the_engine_cannot_build(tmp_path):
    sizes = {"vocab_size": 8, "hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=1)).save_pretrained("model")
    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace('"rope_theta": 10000.0', '"rope_theta": null'))
    with pytest.raises(ValueError, match=r"cannot build model from its config\.json"):
        open_source("model")
