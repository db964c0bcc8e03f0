"""How kernels are defined and launched.

A call is planned once, by a function that is handed meta tensors in place of the real ones and adds launches
to a `Queue`. It may take views of those tensors, and any that it makes become parts of one workspace. It must
not compute with torch, which would do nothing. `bind` gives what runs such a plan on real tensors.

A plan's first run goes through Triton's JIT, which returns the compiled kernels. Later runs hand addresses
straight to those. The interpreter and the offline compilers return none, so they see every run.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, UntypedStorage
from triton import knobs
from triton.runtime import driver

# Leaves room below 2^31 for the indices of a last, partly masked tile.
MAX_NARROW_INDEX = 2**31 - 2**22

# An H100's, assumed for tensors that are on no GPU.
NOMINAL_MULTIPROCESSORS = 132

# Bytes in the widest load. Triton specialises on whether an address is a multiple of it.
_VECTOR = 16
# Each part of a workspace starts a cache line.
_LINE = 128


def kernel(*specialized: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, specialised only on constants, on which arguments are None, and on the named ones.

    By default Triton compiles again whenever an integer becomes 1 or a multiple of 16, as batch and image
    sizes do, or a pointer changes its alignment.
    """

    def decorate(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters
        general = [name for name in parameters if not name.isupper() and name not in specialized]
        return triton.jit(function, do_not_specialize=general, do_not_specialize_on_alignment=general)

    return decorate


class _Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class Queue:
    """The launches of a call, for a device of so many multiprocessors."""

    def __init__(self, processors: int) -> None:
        self.processors = processors
        self.launches: list[_Launch] = []

    def add(self, kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
        self.launches.append(_Launch(kernel, programs, arguments, options))


class _View(NamedTuple):
    """A kernel's tensor, `offset` bytes into one of the call's. The workspace comes after those."""

    base: int
    offset: int
    like: Tensor

    def of(self, tensors: Sequence[Any]) -> Tensor:
        base, like = tensors[self.base], self.like
        start = (base.storage_offset() * base.itemsize + self.offset) // like.itemsize
        if base.is_meta:  # whose `set_` takes milliseconds
            return like
        return base.new_empty(0, dtype=like.dtype).set_(
            base.untyped_storage(), start, like.shape, like.stride()
        )


class _Plan:
    def __init__(self, fill: Callable[..., None], tensors: Sequence[Any], settings: Sequence[Any]) -> None:
        self._device, self._index = tensors[0].device, tensors[0].get_device()
        queue = Queue(multiprocessors(self._device))
        stand_ins = [None if each is None else _stand_in(each) for each in tensors]
        fill(queue, *stand_ins, *settings)

        places = {
            each.untyped_storage(): (base, -_start(each))
            for base, each in enumerate(stand_ins)
            if each is not None
        }
        offsets, self._workspace = _lay_out(queue.launches, places)
        places |= {storage: (len(tensors), offset) for storage, offset in offsets.items()}

        def located(argument: Any) -> Any:
            if not isinstance(argument, Tensor):
                return argument
            base, offset = places[argument.untyped_storage()]
            return _View(base, offset + _start(argument), argument)

        self._launches = [
            each._replace(arguments=(*map(located, each.arguments),)) for each in queue.launches
        ]
        self._direct: Sequence[tuple[Callable[..., None], Callable[..., Any]]] = []

    def run(self, tensors: Sequence[Any], addresses: list[Any]) -> None:
        hook = knobs.runtime.launch_enter_hook
        # Only the JIT calls the hooks of Triton's profiler.
        if not self._direct or getattr(hook, "calls", hook):
            with torch.cuda.device_of(tensors[0]):
                return self._run_through_jit(tensors)
        active, index = driver.active, self._index
        if active.get_current_device() != index:
            with torch.cuda.device(index):
                return self.run(tensors, addresses)
        # Torch's allocator keeps it from other streams, so it may be freed once the launches are queued.
        workspace = self._new_workspace() if self._workspace else None
        addresses += 0 if workspace is None else workspace.data_ptr(), active.get_current_stream(index)
        for base, offset in self._offsets:
            addresses.append(addresses[base] + offset)
        addresses += self._constants
        for launch, arguments in self._direct:
            launch(*arguments(addresses))

    def _new_workspace(self) -> Tensor:
        return torch.empty(self._workspace, dtype=torch.uint8, device=self._device)

    def _run_through_jit(self, tensors: Sequence[Any]) -> None:
        tensors = *tensors, self._new_workspace()
        compiled = [
            kernel[(programs,)](*[x.of(tensors) if type(x) is _View else x for x in arguments], **options)
            for kernel, programs, arguments, options in self._launches
        ]
        if None not in compiled:
            self._go_direct(compiled, len(tensors))

    def _go_direct(self, compiled: Sequence[Any], bases: int) -> None:
        """Each launch picks its arguments from a list of the bases, the stream, offsets and constants."""
        views = [x[:2] for each in self._launches for x in each.arguments if type(x) is _View]
        offsets = list(dict.fromkeys(view for view in views if view[1]))
        constants: list[Any] = []

        def position(argument: Any) -> int:
            if type(argument) is _View:
                return bases + 1 + offsets.index(argument[:2]) if argument.offset else argument.base
            constants.append(argument)
            return bases + len(offsets) + len(constants)

        direct = []
        for binary, (_, programs, arguments, _) in zip(compiled, self._launches, strict=True):
            # As the JIT and Inductor call it. `binary[grid]` takes twice as long, to serve absent hooks.
            rest = binary.function, binary.packed_metadata, None, None, None, *arguments
            positions = [*map(position, (programs, 1, 1)), bases, *map(position, rest)]
            direct.append((binary.run, operator.itemgetter(*positions)))
        self._binaries, self._offsets, self._constants = compiled, offsets, constants  # a freed one unloads
        self._direct = direct  # last, since another thread may be running this plan


def _start(tensor: Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _stand_in(tensor: Tensor) -> Tensor:
    """With the tensor's strides and alignment, and a storage of its own."""
    lead = tensor.data_ptr() % _VECTOR // tensor.itemsize
    storage = torch.empty(lead + span(tensor), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), lead)


def _lay_out(launches: Sequence[_Launch], given: Any) -> tuple[dict[UntypedStorage, int], int]:
    """The offset of each storage that is not `given`, after those still in use, and the bytes of all."""
    uses = [[x.untyped_storage() for x in each.arguments if isinstance(x, Tensor)] for each in launches]
    last = {storage: index for index, storages in enumerate(uses) for storage in storages}
    offsets: dict[UntypedStorage, int] = {}
    ends: dict[UntypedStorage, int] = {}
    for index, storages in enumerate(uses):
        for storage in storages:
            if storage not in given and storage not in offsets:
                offsets[storage] = max((end for each, end in ends.items() if last[each] >= index), default=0)
                ends[storage] = offsets[storage] + round_up(storage.nbytes(), _LINE)
    return offsets, max(ends.values(), default=0)


@functools.lru_cache(maxsize=4096)  # sized to several large networks at several batch sizes
def bind(fill: Callable[..., None], settings: tuple[Hashable, ...], forms: Hashable) -> Callable[..., None]:
    """`run(*tensors)`, which launches what `fill(queue, *tensors, *settings)` adds, on the current stream.

    `run` reads the tensors' shapes, strides and dtypes only as it plans, so the settings and `forms`, which
    is only a cache key, must determine them. It plans for each device, which is the first tensor's, each
    alignment, and each choice of absent tensors.
    """
    plans: dict[tuple[Any, ...], _Plan] = {}

    def run(*tensors: Any) -> None:
        addresses = [None if each is None else each.data_ptr() for each in tensors]
        key = tensors[0].device, *[each and each % _VECTOR for each in addresses]
        if (plan := plans.get(key)) is None:
            plan = plans[key] = _Plan(fill, tensors, settings)
        plan.run(tensors, addresses)

    return run


def call(fill: Callable[..., None], tensors: Sequence[Tensor | None], *settings: Hashable) -> None:
    """`bind` and its run, for a caller that has no quicker way to the tensors' forms."""
    forms = [None if each is None else (each.shape, each.stride(), each.dtype) for each in tensors]
    bind(fill, settings, tuple(forms))(*tensors)


def is_aligned(tensor: Tensor) -> bool:
    """Whether a tensor of a plan starts where a 16-byte load can."""
    return _start(tensor) % _VECTOR == 0


def index_type(*extents: int) -> tl.dtype:
    """The narrowest type that counts to every extent. A kernel derives its offsets from values of it."""
    return tl.int32 if max(extents) <= MAX_NARROW_INDEX else tl.int64


def span(tensor: Tensor) -> int:
    """One more than the offset of a tensor's last element."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def ceil_div(a: int, b: int) -> int:
    """`triton.cdiv` without its microseconds of wrapping."""
    return -(-a // b)


def round_up(value: int, unit: int) -> int:
    return ceil_div(value, unit) * unit


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return NOMINAL_MULTIPROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count
