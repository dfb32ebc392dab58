"""Users' own kernels: CUDA source compiled against a declared pipeline and warploom's headers, launched on tensors."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from numbers import Integral, Real
from typing import Any

import torch

from warploom.pipeline.api import Pipeline
from warploom.pipeline.declare import check_count, check_name
from warploom.pipeline.registers import LANES, MAX_WARPS
from warploom.pipeline.watch import MAX_TIMEOUT, StuckError
from warploom.runtime import arguments, compiler
from warploom.runtime.alarm import WORD, Alarm
from warploom.runtime.arch import SM90
from warploom.runtime.arguments import C_TYPES, Address, Integer, Long, Number, Packed, Record, declare
from warploom.runtime.checks import timeout_seconds
from warploom.runtime.launch import PLAIN_TYPES, Runner, RunnerCache, signature
from warploom.runtime.layout import VECTOR_BYTES, Layout
from warploom.runtime.plan import Launch, Plan
from warploom.runtime.target import hopper_gpu
from warploom.torch_private.tracing import refuse_tracers

_HEADERS = ("copy/cp_async", "groups", "mma/wgmma", "pipeline")
_GRID_SCRATCH = 2 * LANES * 4  # bytes for each block: see GridLaunch


@dataclass(frozen=True)
class TensorMap:
    """A parameter that takes a matrix, and reaches the kernel as a TMA descriptor of swizzled rows x columns boxes."""

    dtype: torch.dtype
    rows: int
    columns: int

    def __post_init__(self) -> None:
        if self.dtype not in C_TYPES or self.dtype.itemsize > 4:
            raise TypeError(f"dtype must be a torch dtype of 1, 2 or 4 bytes, not {self.dtype!r}")
        check_count("rows", self.rows, most=256)
        check_count("columns", self.columns)
        if (nbytes := self.columns * self.dtype.itemsize) not in (64, 128):
            raise ValueError(f"columns must make rows of 64 or 128 bytes, not {nbytes}")


class Kernel:
    """A CUDA kernel called `name`, compiled by NVRTC on first use. `kernel(blocks, **parameters)` launches it.

    source: defines `void run(const Arguments& a)`, which every thread runs once the previous kernel has ended.
    parameters: the fields of Arguments. A dtype takes a tensor and gives a pointer; `int` gives an i64, `float` a
        float, and a TensorMap a TMA descriptor.
    pipeline: gives the source its role and buffer types, and the block its size. Without one, give `threads`.
    cluster: blocks in each cluster.
    cooperative: all the blocks run at once, so that ThisGrid works; `timeout` bounds its waits, in seconds.
    """

    def __init__(
        self,
        name: str,
        source: str,
        parameters: Mapping[str, torch.dtype | type | TensorMap],
        *,
        pipeline: Pipeline | None = None,
        threads: int | None = None,
        cluster: int = 1,
        cooperative: bool = False,
        timeout: float = 2.0,
    ) -> None:
        check_name("name", name)
        check_count("cluster", cluster, most=SM90.max_cluster)
        if not isinstance(source, str):
            raise TypeError(f"source must be text, not a {type(source).__name__}")
        if not isinstance(pipeline, Pipeline | None) or (pipeline is None) == (threads is None):
            raise TypeError("give either pipeline, a Pipeline, or threads")
        if not isinstance(cooperative, bool):
            raise TypeError(f"cooperative must be True or False, not {cooperative!r}")
        for header in re.findall(r'^#include "(.+)"', source, re.MULTILINE):
            if not (compiler.PACKAGE / header).is_file():
                raise ValueError(f"source includes {header}, which is not one of warploom's headers; put its text in")
        self.name, self._cluster, self._cooperative = name, cluster, cooperative
        self._parameters = _checked_parameters(parameters, cooperative)
        self._timeout = timeout_seconds(timeout, MAX_TIMEOUT)
        self._plan = pipeline.plan() if pipeline else None
        if name == "run" or (self._plan and name in self._plan._flow.names):
            raise ValueError(f"name cannot be {name}, which the kernel's source uses for something else")
        self._threads = self._plan.threads if self._plan else threads or 0
        check_count("threads", self._threads, most=MAX_WARPS * LANES)
        if self._threads % LANES:
            raise ValueError(f"threads must be a multiple of {LANES}, not {threads}")
        if self._plan and self._plan._flow.peers:
            sizes = sorted({prod(shape.values()) for shape in self._plan._cluster_shapes})
            if cluster not in sizes:
                raise ValueError(f"cluster is {cluster}, but the pipeline's peers make clusters of {sizes}")
        self._kernel = compiler.Kernel(name, self._complete(source))
        self._cache = RunnerCache()
        self._timed_out = Alarm(
            StuckError,
            f"a grid barrier of {name} timed out after {self._timeout:g} s, since not every block reached it, so that "
            "its results are incomplete",
        )

    def _record(self, layouts: Mapping[str, Layout]) -> Record:
        """Parameter i has slot i among both the addresses and the numbers. The alarm, a result and scratch follow."""
        fields: dict[str, Any] = {}
        for slot, (name, kind) in enumerate(self._parameters.items()):
            if isinstance(kind, TensorMap):
                matrix = layouts.get(name, Layout(slot, (), (), kind.dtype))
                fields[name] = arguments.TensorMap(matrix, kind.rows, kind.columns)
            elif isinstance(kind, torch.dtype):
                fields[name] = Address(kind, slot)
            else:
                fields[name] = Integer(slot) if kind is int else Number(slot)
        if self._cooperative:
            flag, scratch = len(self._parameters), len(self._parameters) + 2
            pointers = {"by_block": Address(torch.float32, scratch), "timeouts": Address(WORD, flag)}
            fields["grid"] = Record("GridLaunch", **pointers, timeout_ns=Long(self._timeout * 1e9))
        record = Record("Arguments")
        record.fields = fields  # a name in capitals is a field like any other here
        return record

    def _complete(self, source: str) -> str:
        lines = [
            *(f'#include "include/{header}.cuh"' for header in _HEADERS),
            declare(self._record({}), known={"GridLaunch"}),
            self._plan.source() if self._plan else f"constexpr int THREADS = {self._threads};",
            "INLINE void run(const Arguments& a);",
            f'extern "C" __global__ __launch_bounds__(THREADS, {"BLOCKS_PER_SM" if self._plan else 1})',
            f"void {self.name}(const __grid_constant__ Arguments a) {{ wait_for_previous_kernel(); run(a); }}",
            f'#line 1 "{self.name}"',
        ]
        return "\n".join([*lines, source])

    def compile(self) -> list[str]:
        """Compile now, which needs no GPU. Returns ptxas's complaints of spills, stack frames and serialised wgmma."""
        return compiler.compile_kernel(self._kernel).defects

    def _launch(self, blocks: int, layouts: Mapping[str, Layout]) -> Launch:
        shared_bytes = self._plan.shared_bytes if self._plan else 0
        shape = blocks // self._cluster, self._threads, shared_bytes, self._cluster
        return Launch(
            self._kernel, Packed(self._record(layouts)), *shape, cooperative=self._cooperative, pipeline=self._plan
        )

    def resident_blocks(self, device: torch.device | str | int = "cuda") -> int:
        """How many blocks the GPU, or the current stream's green context, holds at once.

        That is the size of a persistent grid, and the limit of a cooperative one.
        """
        with torch.cuda.device(hopper_gpu(device, "Kernels")):
            from warploom.runtime import driver

            launch = self._launch(self._cluster, {})
            return self._cluster * driver.resident_clusters(launch, torch.cuda.current_device())

    def __call__(self, blocks: int, /, **values: Any) -> None:
        """Launch on the current stream of the tensors' device."""
        check_count("blocks", blocks, least=0, most=2**31 - 1)
        if values.keys() != self._parameters.keys():
            given = ", ".join(values) or "nothing"
            raise TypeError(f"{self.name} takes {', '.join(self._parameters)}, but was given {given}")
        refuse_tracers(self.name, values)
        ordered = [_checked_value(name, kind, values[name]) for name, kind in self._parameters.items()]
        tensors, key = [value if isinstance(value, torch.Tensor) else None for value in ordered], [blocks]
        addresses = signature(tensors, key)
        assert addresses is not None
        if (runner := self._cache.runners.get(tuple(key))) is None:
            runner = self._cache.add(tuple(key), self._bind(blocks, tensors))
        slots = [value % 2**64 if isinstance(value, int) else at for value, at in zip(ordered, addresses, strict=True)]
        if self._cooperative:
            slots.append(self._timed_out.address(runner.index))
        runner.run(slots, tuple(ordered), None)

    def _bind(self, blocks: int, tensors: list[torch.Tensor | None]) -> Runner:
        named = {name: t for name, t in zip(self._parameters, tensors, strict=True) if t is not None}
        first, like = next(iter(named.items()))
        layouts = {name: Layout.of(named[name], slot) for slot, name in enumerate(self._parameters) if name in named}
        for name, tensor in named.items():
            if tensor.device != like.device:
                raise ValueError(f"{name} is on {tensor.device}, but {first} is on {like.device}")
            if not isinstance(self._parameters[name], TensorMap):
                if not tensor.is_contiguous() or layouts[name].misalignment:
                    raise ValueError(f"{name} must be contiguous, and start at a multiple of {VECTOR_BYTES} bytes")
            elif tensor.dim() != 2 or not arguments.TensorMap.can_address(layouts[name]):
                raise ValueError(f"{name} must be a matrix, not empty, with contiguous rows at multiples of 16 bytes")
        if blocks % self._cluster:
            raise ValueError(f"blocks is {blocks}, but must be a multiple of the cluster's {self._cluster}")
        device = hopper_gpu(like.device, "Kernels")
        if self._cooperative and blocks > (most := self.resident_blocks(device)):
            raise ValueError(f"blocks is {blocks}, but a cooperative launch of {self.name} can have at most {most}")
        plan = Plan((self._launch(blocks, layouts),) if blocks else (), blocks * _GRID_SCRATCH * self._cooperative)
        return Runner(plan, device, (0,), torch.uint8)

    def check(self) -> None:
        """Wait for the current device, and raise StuckError if a grid barrier has timed out. So does the next call."""
        if self._cooperative and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._timed_out.check()


def _checked_parameters(parameters: Any, cooperative: bool) -> dict[str, Any]:
    if not isinstance(parameters, Mapping):
        raise TypeError(f"parameters must map names to kinds, not be a {type(parameters).__name__}")
    for name, kind in parameters.items():
        check_name("a parameter's name", name)
        if not isinstance(kind, TensorMap) and kind not in (int, float, *C_TYPES):
            raise TypeError(
                f"parameter {name} must be int, float, a TensorMap or a torch dtype of real numbers, not {kind!r}"
            )
    if cooperative and "grid" in parameters:
        raise ValueError("no parameter may be named grid: a cooperative kernel finds its launch there")
    if all(kind in (int, float) for kind in parameters.values()):
        raise ValueError("parameters must include a tensor, which says where the kernel runs")
    return dict(parameters)


def _checked_value(name: str, kind: Any, value: Any) -> Any:
    if kind is float or kind is int:
        if not issubclass(type(value), Integral if kind is int else Real):
            raise TypeError(f"{name} must be {'a whole' if kind is int else 'a'} number, not a {type(value).__name__}")
        if kind is int and not -(2**63) <= int(value) < 2**63:
            raise ValueError(f"{name} is {value}, which does not fit in 64 bits")
        return kind(value)
    dtype = getattr(kind, "dtype", kind)
    if value is None or type(value) not in PLAIN_TYPES or value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a plain dense tensor, not a {type(value).__name__}")
    if value.is_neg():
        raise ValueError(f"{name} is a negated view, whose memory holds other values: pass {name}.resolve_neg()")
    if value.dtype is not dtype:
        raise TypeError(f"{name} has dtype {value.dtype}, but must be {dtype}")
    return value
