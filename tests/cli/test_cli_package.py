"""The wheel, and what all commands share."""

import email
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from warploom.cli import COMMANDS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_neither_torch_nor_another_command(command):
    words = [sys.executable, "-v", "-m", "warploom", command, "--help"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "--json" in done.stdout
    assert "import 'torch'" not in done.stderr
    imported = [name for name, (module, _) in COMMANDS.items() if f"import 'warploom.cli.{module}'" in done.stderr]
    assert imported == [command]


def test_the_wheel_is_pure_complete_and_leaves_torch_alone(tmp_path):
    shutil.copytree(ROOT / "src/warploom", tmp_path / "src/warploom", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    sources = {str(path.relative_to(tmp_path / "src")) for path in tmp_path.glob("src/**/*") if path.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True, check=True)

    (path,) = tmp_path.glob("dist/*-py3-none-any.whl")
    with zipfile.ZipFile(path) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("warploom/")} == sources
        metadata = email.message_from_bytes(wheel.read(next(n for n in wheel.namelist() if n.endswith("/METADATA"))))
    needs = [Requirement(line) for line in metadata.get_all("Requires-Dist")]
    assert sorted(str(need) for need in needs if need.name in ("torch", "transformers")) == ["torch", "transformers"]
