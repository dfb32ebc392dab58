import fcntl
import gc
import os
import tempfile
from pathlib import Path

import pytest

# Before warploom reads its settings: tests, and the processes they start, never touch the user's cache.
_cache = tempfile.TemporaryDirectory(prefix="warploom-tests-")
os.environ.setdefault("WARPLOOM_CACHE", _cache.name)

pytest.register_assert_rewrite("traps")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The same tests hold the references to the contract in CI, and the kernels on a GPU."""
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def heavy_tests_take_turns(request, tmp_path_factory):
    """Under `-n`, several at once would fill the card, as would what each leaves in its allocator's cache."""
    if not request.node.get_closest_marker("heavy"):
        yield
        return
    import torch

    with open(tmp_path_factory.getbasetemp().parent / "heavy.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def lenient(monkeypatch):
    """Fallbacks are allowed and warn afresh, and later tests do not see them counted."""
    from warploom.runtime import counters

    monkeypatch.delenv("WARPLOOM_STRICT", raising=False)
    monkeypatch.setattr(counters, "_warned", set())
    monkeypatch.setattr(counters.counters, "fallbacks", counters.counters.fallbacks)


@pytest.fixture
def unrefused(monkeypatch):
    """On a CPU, attention's references answer a bad index as they do on a GPU, and do not raise."""
    for module in "warploom.ops.attention.reference", "warploom.runtime.checks":
        monkeypatch.setattr(f"{module}.check_indices", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def quick_tests_compile_nothing(request):
    """Under --quick, a test is skipped where it reaches NVRTC or Inductor's code generation."""
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("quick"):
            for name in "cuda.bindings.nvrtc.nvrtcCreateProgram", "torch._inductor.compile_fx.fx_codegen_and_compile":
                patch.setattr(name, lambda *_, **__: pytest.skip("compiles, which --quick leaves out"))
        yield


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out tests that compile, need a GPU or take long")


def pytest_configure(config):
    if tool := os.environ.get("WARPLOOM_TEST_SANITIZER"):
        import sanitizers

        sanitizers.adapt_to(tool)
    config.addinivalue_line("markers", "heavy: needs about 20 GiB of GPU memory")
    config.addinivalue_line("markers", "slow: takes minutes")


def keep_quick_tests(config, items):
    listed = set(Path(__file__).with_name("not_quick.txt").read_text().splitlines())
    left_out = {
        item
        for item in items
        if listed & {item.path.stem, item.originalname} or any(map(item.get_closest_marker, ("gpu", "heavy", "slow")))
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def start_slow_tests_first(items, workers):
    """`--dist worksteal` deals each worker a run of neighbours: a slow test goes at the head of a run of its own."""
    slow = [item for item in items if item.get_closest_marker("slow")][:workers]
    total = len(items)
    items[:] = [item for item in items if item not in slow]
    for worker, item in enumerate(slow):
        items.insert(worker * total // workers, item)


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    import torch

    if config.getoption("quick"):
        keep_quick_tests(config, items)
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        start_slow_tests_first(items, int(workers))
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        return
    # The garbage collector would spend a tenth of the run on walking torch's and Transformers' modules.
    gc.freeze()
    gc.set_threshold(50_000)
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))
