"""The CUDA driver calls for kernels, streams and graphs. Imported only when a tensor is on a Hopper GPU."""

import contextlib
import ctypes
import weakref
from collections.abc import Iterator
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from warploom.runtime.arguments import MAP_BYTES, Address, Integer, Number, TensorMap
from warploom.runtime.cache import fetch
from warploom.runtime.compiler import Kernel, nvrtc_version
from warploom.runtime.counters import counters
from warploom.runtime.integers import round_up
from warploom.runtime.layout import VECTOR_BYTES
from warploom.runtime.plan import Launch
from warploom.runtime.target import describe
from warploom.runtime.versions import GREEN_CONTEXT_DRIVER, PDL_DRIVER, cuda_version, dotted

_SWIZZLES = {
    0: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
    32: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_32B,
    64: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_MAP_TYPES = {  # TMA only moves bits
    1: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
    4: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT32,
    8: cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT64,
}
_MAX_STREAMS = 256
_replace_address, _launch_kernel = cu.cuTensorMapReplaceAddress, cu.cuLaunchKernelEx


class DriverError(RuntimeError):
    """A CUDA driver call failed."""


def checked(action: str, result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise DriverError(f"warploom could not {action}: {result[0].name}")
    return result[-1]


def _version() -> tuple[int, int]:
    return cuda_version(checked("ask the driver's version", cu.cuDriverGetVersion()))


@cache
def _primary_context(device: int) -> Any:
    if (version := _version())[0] < nvrtc_version()[0]:
        raise DriverError(
            f"the driver supports CUDA {dotted(version)}, but NVRTC is {dotted(nvrtc_version())}: "
            f"update the driver, or install a torch built for CUDA {version[0]}"
        )
    handle = checked("find the device", cu.cuDeviceGet(device))
    return checked("open the device", cu.cuDevicePrimaryCtxRetain(handle))


def adopt_thread(device: int) -> None:
    """PyTorch gives a new thread its context lazily, inside the runtime API, which the driver API never passes."""
    if not int(checked("read the thread's context", cu.cuCtxGetCurrent())):
        checked("set the thread's context", cu.cuCtxSetCurrent(_primary_context(device)))


@cache
def load(kernel: Kernel, shared_bytes: int, device: int) -> tuple[Any, Any]:
    """The module and its function. Modules are never unloaded: a captured graph may use one at any later time."""
    _primary_context(device)
    module = checked(f"load {kernel.name}", cu.cuModuleLoadData(fetch(kernel, describe(device).arch)))
    function = checked(f"find {kernel.name}", cu.cuModuleGetFunction(module, kernel.name.encode()))
    limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(f"give {kernel.name} its shared memory", cu.cuFuncSetAttribute(function, limit, shared_bytes))
    return module, function


def _encode(spec: TensorMap, address: int) -> bytes:
    axes, columns, size = spec.axes, spec.matrix.shape[-1], spec.matrix.dtype.itemsize
    any_pitch = round_up(columns * size, VECTOR_BYTES)  # an axis of one element must have a valid one too
    box = spec.box_columns, spec.box_rows, *spec.box_outer[::-1]
    if walk := spec.traversal:
        encode, steps = cu.cuTensorMapEncodeIm2col, [1, *walk.strides[::-1], 1]
        extents: list[Any] = [list(walk.lower[::-1]), list(walk.upper[::-1]), *box]
    else:
        encode, steps = cu.cuTensorMapEncodeTiled, [1] * len(box)
        extents = [[cu.cuuint32_t(extent) for extent in box]]
    encoded = encode(
        _MAP_TYPES[size],
        len(steps),
        address,
        [cu.cuuint64_t(columns), *(cu.cuuint64_t(extent) for extent, _ in axes)],
        [cu.cuuint64_t(stride * size if extent > 1 else any_pitch) for extent, stride in axes],
        *extents,
        [cu.cuuint32_t(step) for step in steps],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[spec.box_columns * size * spec.swizzled],
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(checked("describe a tensor to TMA", encoded).getPtr(), MAP_BYTES)


def launch_config(launch: Launch, clusters: int, stream: int, pdl: bool = True) -> Any:
    config, kinds = cu.CUlaunchConfig(), cu.CUlaunchAttributeID
    config.gridDimX, config.blockDimX = clusters * launch.cluster_blocks, launch.threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes, config.hStream = launch.shared_bytes, stream
    start, cluster = cu.CUlaunchAttribute(), cu.CUlaunchAttribute()
    if launch.cooperative:
        start.id, start.value.cooperative = kinds.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    else:
        start.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        # Any launch may be captured. On an older driver, a kernel just starts after the one before it has ended.
        start.value.programmaticStreamSerializationAllowed = int(_version() >= PDL_DRIVER)
    cluster.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x = launch.cluster_blocks
    cluster.value.clusterDim.y = cluster.value.clusterDim.z = 1
    attributes = [start] * (launch.cooperative or pdl) + [cluster] * (launch.cluster_blocks > 1)
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def resident_clusters(launch: Launch, device: int) -> int:
    """How many of the launch's clusters, or blocks if it has none, the GPU or current green context holds at once."""
    adopt_thread(device)
    _, function = load(launch.kernel, launch.shared_bytes, device)
    where = describe(device)
    if launch.cluster_blocks > 1 and not where.grain:
        config = launch_config(launch._replace(cooperative=False), launch.clusters, 0)
        return checked("size the grid", cu.cuOccupancyMaxActiveClusters(function, config))
    each = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, launch.threads, launch.shared_bytes)
    each = checked("size the grid", each)
    return where.resident_clusters(launch.cluster_blocks, each) if where.grain else each * where.sms


def split_sms(device: int, count: int, sms: int) -> list[Any]:
    """Up to `count` disjoint sets of the GPU's SMs. The driver rounds `sms` up to a size that it can make."""
    if (version := _version()) < GREEN_CONTEXT_DRIVER:
        raise DriverError(
            f"compute groups need a driver for CUDA {dotted(GREEN_CONTEXT_DRIVER)} or newer, but this one supports "
            f"{dotted(version)}: update the driver"
        )
    adopt_thread(device)
    handle = checked("find the device", cu.cuDeviceGet(device))
    whole = checked("list the SMs", cu.cuDeviceGetDevResource(handle, cu.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM))
    status, sets, made, _ = result = cu.cuDevSmResourceSplitByCount(count, whole, 0, sms)
    if status == cu.CUresult.CUDA_ERROR_INVALID_RESOURCE_CONFIGURATION:
        return []
    checked("split the SMs", result)
    return sets[:made]


def green_context(device: int, sets: list[Any]) -> Any:
    """Over sets from one call of `split_sms`. It shares the primary context's memory and kernels."""
    described = checked("join sets of SMs", cu.cuDevResourceGenerateDesc(sets, len(sets)))
    handle, flags = checked("find the device", cu.cuDeviceGet(device)), cu.CUgreenCtxCreate_flags
    return checked("make a compute group", cu.cuGreenCtxCreate(described, handle, flags.CU_GREEN_CTX_DEFAULT_STREAM))


def green_stream(context: Any) -> int:
    return int(
        checked("make a stream", cu.cuGreenCtxStreamCreate(context, cu.CUstream_flags.CU_STREAM_NON_BLOCKING, 0))
    )


def new_stream(device: int) -> int:
    """Of the thread's current context."""
    adopt_thread(device)
    return int(checked("make a stream", cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def relax_thread(device: int) -> Any:
    """Let this thread allocate and wait while any thread captures, and spoil no capture. Returns its former mode."""
    adopt_thread(device)
    relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    return checked("change the capture mode", cu.cuThreadExchangeStreamCaptureMode(relaxed))


@contextlib.contextmanager
def _relaxed(device: int) -> Iterator[None]:
    """So that a capture may be under way."""
    mode = relax_thread(device)
    try:
        yield
    finally:
        checked("restore the capture mode", cu.cuThreadExchangeStreamCaptureMode(mode))


def _pin(device: int, size: int) -> int:
    with _relaxed(device):
        return checked(f"pin {size} bytes of host memory", cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE))


def _unpin(device: int, address: int) -> None:
    with contextlib.suppress(DriverError), _relaxed(device):  # a device that has faulted refuses
        cu.cuMemFreeHost(address)


def pinned_bytes(device: int, size: int) -> ctypes.Array[ctypes.c_ubyte]:
    """Host memory that copies can reach at PCIe's rate. It is freed with the array."""
    memory = (ctypes.c_ubyte * size).from_address(address := _pin(device, size))
    weakref.finalize(memory, _unpin, device, address).atexit = False
    return memory


def pinned_words(device: int, count: int) -> ctypes.Array[ctypes.c_int]:
    """Zeros in host memory that kernels can write."""
    words = (ctypes.c_int * count).from_address(_pin(device, count * ctypes.sizeof(ctypes.c_int)))
    ctypes.memset(words, 0, ctypes.sizeof(words))
    return words


def restart_capture(stream: int) -> None:
    """Drop what the stream has captured, even if that is spoilt, and begin an empty capture."""
    status, spoilt = cu.cuStreamEndCapture(stream)
    if not status:
        cu.cuGraphDestroy(spoilt)
    cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)


def upload_graph(executable: int, stream: int) -> None:
    """Do what its first replay would, without running it."""
    checked("upload a graph", cu.cuGraphUpload(executable, stream))


class Launcher:
    """A launch with its kernel loaded and its arguments packed. It belongs to one thread, which may patch it freely."""

    def __init__(self, launch: Launch, device: int, addresses: list[int]) -> None:
        self.launch, self.clusters = launch, launch.clusters
        self.module, self.function = load(launch.kernel, launch.shared_bytes, device)
        self.configs: dict[int, Any] = {}
        if launch.persistent and launch.cluster_blocks > 1:
            self.clusters = max(1, min(launch.clusters, resident_clusters(launch, device)))

        packed = launch.arguments
        self.storage = ctypes.create_string_buffer(len(packed.data) + MAP_BYTES)
        skip = -ctypes.addressof(self.storage) % MAP_BYTES
        self.pointer = ctypes.c_void_p(ctypes.addressof(self.storage) + skip)
        self.table = ctypes.addressof(self.pointer)
        data = memoryview(self.storage).cast("B")[skip : skip + len(packed.data)]
        data[:] = packed.data
        self.words, self.floats = data.cast("Q"), data.cast("f")
        self.pointers = [(at // 8, to.slot, to.offset) for at, to in packed.of_kind(Address)]
        self.pointers += [(at // 8, integer.slot, 0) for at, integer in packed.of_kind(Integer)]
        self.numbers = [(at // 4, number.slot) for at, number in packed.of_kind(Number)]
        self.maps = []
        for at, spec in packed.of_kind(TensorMap):
            if not spec.box_rows:
                continue
            data[at : at + MAP_BYTES] = _encode(spec, addresses[spec.matrix.slot] + spec.matrix.offset)
            handle = cu.CUtensorMap(_ptr=ctypes.addressof(self.storage) + skip + at)
            self.maps.append((handle, spec.matrix.slot, spec.matrix.offset))

    def set_global(self, name: str, value: bytes) -> None:
        _, address, _ = result = cu.cuModuleGetGlobal(self.module, name.encode())
        checked(f"find {name}", result)
        checked(f"set {name}", cu.cuMemcpyHtoD(address, value, len(value)))
        checked(f"set {name}", cu.cuCtxSynchronize())  # the copy is ordered with no other stream

    def run(self, addresses: list[int], numbers: tuple[float, ...], stream: int) -> None:
        for index, slot, offset in self.pointers:
            self.words[index] = addresses[slot] + offset
        for index, slot in self.numbers:
            self.floats[index] = numbers[slot]
        for handle, slot, offset in self.maps:
            if (result := _replace_address(handle, addresses[slot] + offset))[0]:
                checked("point TMA at a tensor", result)
        config = self.configs.get(stream)
        if config is None:
            if len(self.configs) == _MAX_STREAMS:
                self.configs.clear()
            config = self.configs[stream] = launch_config(self.launch, self.clusters, stream)
        if (result := _launch_kernel(config, self.function, self.table, 0))[0]:
            checked(f"launch {self.launch.kernel.name}", result)
        counters.launches += 1
