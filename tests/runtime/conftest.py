import os
import subprocess
import sys
import textwrap

import pytest

from warploom.runtime.settings import settings


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache of the test's own, for this process and its children, and otherwise the default settings."""
    path = tmp_path / "cache"
    for name in [name for name in os.environ if name.startswith("WARPLOOM_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("WARPLOOM_CACHE", str(path))
    for name, value in {"cache": path, "on_miss": "compile", "disable": frozenset()}.items():
        monkeypatch.setattr(settings, name, value)
    return path


@pytest.fixture
def start():
    """Starts a child Python on some code. None outlives the test."""
    children = []

    def start(code, *, cwd=None, **variables):
        environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, "-B", "-c", textwrap.dedent(code)]
        children.append(subprocess.Popen(command, env=environment, cwd=cwd, text=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def run(start):
    """The words that a child prints. It must succeed."""

    def run(code, **options):
        child = start(code, **options)
        output, errors = child.communicate(timeout=120)
        assert child.returncode == 0, errors
        return output.split()

    return run
