"""`warploom doctor`. Each check imports what it examines, since any of that may be broken."""

import argparse
import ctypes
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import NamedTuple

from warploom.bench import one_line, progress
from warploom.cli.output import Outcome, table
from warploom.runtime.versions import GREEN_CONTEXT_DRIVER, OLDEST, PDL_DRIVER, cuda_version, dotted, require

OK, WARNING, FAULT, SKIPPED = "ok", "warning", "fault", "skipped"
# Needs the `a` of sm_90a, so it compiles only where the real kernels can.
_PROBE = 'extern "C" __global__ void probe() { asm volatile("wgmma.fence.sync.aligned;"); }'
_LOST_BEFORE = {
    PDL_DRIVER: "kernels do not overlap their launches, which is slower",
    GREEN_CONTEXT_DRIVER: "compute groups raise an error",
}


class Finding(NamedTuple):
    status: str
    detail: str
    mend: str | None = None


class Check(NamedTuple):
    run: Callable[[], Finding]
    mend: str  # if it raises
    needs: tuple[str, ...] = ()
    for_kernels: bool = False  # so a machine on which none would run can do without it


def _package(name: str) -> Finding:
    require(name)
    return Finding(OK, str(import_module(name).__version__))


def _settings() -> Finding:
    from warploom.runtime.settings import settings

    if settings.disable:
        return Finding(WARNING, f"disabled: {', '.join(sorted(settings.disable))}", "unset WARPLOOM_DISABLE")
    return Finding(OK, f"on_miss {settings.on_miss}, strict {'on' if settings.strict else 'off'}")


def _nvrtc() -> Finding:
    from warploom.runtime.compiler import nvrtc_version

    return Finding(OK, dotted(nvrtc_version()))


def _compile() -> Finding:
    from warploom.runtime.compiler import Kernel, compile_kernel

    return Finding(OK, f"built a kernel of {len(compile_kernel(Kernel('probe', _PROBE)).cubin)} bytes for sm_90a")


def _driver_version() -> tuple[int, int] | None:
    """Asked of the library itself, so that the answer does not depend on torch or cuda-bindings."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return cuda_version(version.value) if version.value else None


def _has_gpu() -> bool:
    """Asked of the driver, since torch sees no GPU behind one that is too old. An image may have it and no GPU."""
    return bool(_driver_version()) and ctypes.CDLL("libcuda.so.1").cuInit(0) == 0


def _driver(no_gpu: str) -> Finding:
    if version := _driver_version():
        return Finding(OK, f"supports CUDA {dotted(version)}")
    mend = "install NVIDIA's driver, or start the container with `--gpus all`; until then operators run on the CPU"
    return Finding(no_gpu, "no NVIDIA driver", mend)


def _features() -> Finding:
    version = _driver_version() or (0, 0)
    if lost := [f"before CUDA {dotted(oldest)}, {what}" for oldest, what in _LOST_BEFORE.items() if version < oldest]:
        return Finding(
            WARNING, "; ".join(lost), f"update the driver to one for CUDA {dotted(max(_LOST_BEFORE))} or newer"
        )
    return Finding(OK, "the driver has PDL in graphs, and compute groups")


def _pairing() -> Finding:
    from warploom.runtime.compiler import nvrtc_version

    (driver, _), (nvrtc, _) = _driver_version() or (0, 0), nvrtc_version()
    if driver >= nvrtc:
        return Finding(OK, f"the driver loads what NVRTC {nvrtc} builds")
    mend = f"update the driver, or install a torch built for CUDA {driver}"
    return Finding(FAULT, f"NVRTC {nvrtc} is newer than the driver's CUDA {driver}", mend)


def _gpu(no_gpu: str) -> Finding:
    import torch

    from warploom.bench.machine import why_no_kernels

    if torch.version.cuda is None:
        return Finding(no_gpu, "this torch was built without CUDA", "install a CUDA build of torch")
    if not torch.cuda.is_available():
        mend = f"check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists a GPU and CUDA {torch.version.cuda} or newer"
        return Finding(no_gpu, "torch sees no GPU", mend)
    if reason := why_no_kernels():
        return Finding(no_gpu, reason, "use an H100, H200 or another Hopper GPU; others run the PyTorch reference")
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Finding(OK, f"{gpu.name}, {gpu.multi_processor_count} SMs, {gpu.total_memory / 2**30:.0f} GiB")


def _cache() -> Finding:
    from warploom.runtime.cache import SUFFIX, read_entry
    from warploom.runtime.settings import settings

    if (folder := settings.cache) is None:
        return Finding(OK, "in memory only")
    entries = sorted(folder.glob(f"*{SUFFIX}"))
    damaged = [entry.name for entry in entries if read_entry(entry) is None]
    detail = f"{folder}: {len(entries)} entries, {len(damaged)} damaged"
    try:  # in the nearest folder that exists, because looking must not create anything
        with tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if path.exists())) as file:
            file.write(b"warploom")
    except OSError as error:
        mend = "set WARPLOOM_CACHE to a writable folder, or every process compiles again what this one lacks"
        return Finding(WARNING, f"{detail}, not writable ({error.strerror})", mend)
    if damaged:
        mend = f"each is rebuilt when next compiled, or delete {' '.join(damaged[:3])}{' ...' * (len(damaged) > 3)}"
        return Finding(WARNING, f"{detail}, writable", mend)
    return Finding(OK, f"{detail}, writable")


def _tuning() -> Finding:
    from warploom.bench.machine import current_target, why_no_kernels
    from warploom.gemm.tuning import active, file
    from warploom.runtime.settings import settings

    target = None if why_no_kernels() else current_target()
    if settings.tuning is not ...:
        paths = [settings.tuning] if settings.tuning else []
    else:  # with no GPU here, every GPU's
        name = file.FILE_NAME.format(card=file.card_name(target) if target else "*")
        paths = sorted(settings.cache.glob(name)) if settings.cache else []
    found = []
    for path in paths:
        try:
            found.append(f"{path}: {len(active.read(path, target))} entries")
        except file.Unusable as error:
            mend = "remove the file or correct WARPLOOM_TUNING, and run `warploom tune` on this GPU"
            return Finding(WARNING, f"{path} is ignored: {error}", mend)
    return Finding(OK, "; ".join(found) or "no tuning file in use")


def _launch() -> Finding:
    import torch

    import warploom as wl
    from warploom.runtime.settings import settings

    # Small whole numbers, so that the right answer is exact.
    x, weight = torch.randint(-2, 3, (256, 128)).half(), torch.randint(-2, 3, (128, 128)).half()
    expected = (x.float() @ weight.float().T).half()
    before, cache, on_miss, disable = wl.stats(), settings.cache, settings.on_miss, settings.disable
    wl.configure(cache=None, on_miss="compile", disable=())
    try:
        right = all(torch.equal(wl.linear(x[:m].cuda(), weight.cuda()).cpu(), expected[:m]) for m in (1, 256))
    finally:
        wl.configure(cache=cache, on_miss=on_miss, disable=disable)
    if not right or wl.stats().launches == before.launches:
        raise RuntimeError("wl.linear ran no kernel" if right else "wl.linear gave a wrong result")
    return Finding(OK, "wl.linear is exact with 1 row and with 256")


def _checks(no_gpu: str) -> dict[str, Check]:
    nvrtc_mend = "install a CUDA build of torch, or run `pip install '.[cu13]'` (or cu12) in warploom's checkout"
    packages = {
        name: Check(partial(_package, name), f"run `pip install --upgrade '{name}>={dotted(oldest)}'`")
        for name, oldest in OLDEST.items()
    }
    return {
        **packages,
        "settings": Check(_settings, "correct or unset that variable"),
        "nvrtc": Check(_nvrtc, nvrtc_mend, for_kernels=True),
        "compile": Check(_compile, nvrtc_mend, ("nvrtc",), for_kernels=True),
        "cache": Check(_cache, "set WARPLOOM_CACHE to a folder that you can read and write", ("settings",)),
        "tuning": Check(_tuning, "set WARPLOOM_TUNING=off", ("torch", "settings")),
        "driver": Check(partial(_driver, no_gpu), "reinstall NVIDIA's driver"),
        "features": Check(_features, "update the driver", ("driver",)),
        "pairing": Check(_pairing, "update the driver", ("driver", "nvrtc"), for_kernels=True),
        "card": Check(partial(_gpu, no_gpu), "check that `nvidia-smi` lists the GPU", ("torch", "driver")),
        "launch": Check(_launch, "report this as a bug, with this output", ("card", "compile", "pairing", "settings")),
    }


def _examine(no_gpu: str) -> dict[str, Finding]:
    """`no_gpu` is the status to give to the lack of a usable GPU."""
    progress("Checking this machine ...")
    findings: dict[str, Finding] = {}
    for name, check in _checks(no_gpu).items():
        if unmet := [need for need in check.needs if findings[need].status != OK]:
            findings[name] = Finding(SKIPPED, f"needs {', '.join(unmet)}")
            continue
        try:
            findings[name] = check.run()
        except Exception as error:  # a broken installation can raise anything
            findings[name] = Finding(FAULT, one_line(error), check.mend)
        if check.for_kernels and findings[name].status == FAULT and not _has_gpu():
            findings[name] = findings[name]._replace(status=no_gpu)
    return findings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--require-gpu", action="store_true", help="count the lack of a Hopper GPU as a fault")


def run(arguments: argparse.Namespace) -> Outcome:
    findings = _examine(no_gpu=FAULT if arguments.require_gpu else WARNING)
    faults = [name for name, finding in findings.items() if finding.status == FAULT]
    rows = [(name, finding.status, finding.detail) for name, finding in findings.items()]
    mends = [f"To mend {name}: {finding.mend}" for name, finding in findings.items() if finding.mend]
    checks, summary = table(("check", "status", "found"), rows, text_columns=3), ", ".join(faults) or "none"
    data = {"ok": not faults, "checks": {name: finding._asdict() for name, finding in findings.items()}}
    return Outcome(data, [checks, "", *mends, f"Faults: {summary}."], failed=bool(faults))
