"""Binding and calling a GPU kernel. Device arrays are used in place; host arrays are copied at every call."""

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, cast

import numpy as np

from kernelgen_client.calling.arguments import (
    CheckedArgument,
    Parameter,
    address_of,
    check,
    extent_of,
    layout_fault,
    slots_of,
)
from kernelgen_client.calling.binding import BOUND_IN_PLACE, Binding
from kernelgen_client.calling.sizes import Sizes
from kernelgen_client.cuda import launches
from kernelgen_client.cuda.device_arrays import LEGACY_STREAM, Library, current_streams, device_of, identity
from kernelgen_client.cuda.driver import Device, LoadedPtx, devices_for
from kernelgen_client.errors import ArgumentError

_REMEMBERED = 256  # launches of one kernel


@dataclass
class _OnDevice:
    """The storage of an argument whose address is a device's."""

    ordinal: int
    library: Library | None
    is_copy: bool = False


class GpuBinding(Binding):
    def __init__(self, manifest: Mapping[str, Any], ptx: bytes) -> None:
        super().__init__(manifest)
        self._ptx = ptx
        self._devices = devices_for(manifest["target"])
        self._modules: dict[int, LoadedPtx] = {}  # shared by all bindings of the kernel
        self._leader: Library | None = None  # within a call, the library on whose stream it launches

    def check(self, parameter: Parameter, value: Any, sizes: Sizes, lasting: bool) -> CheckedArgument:
        in_place = BOUND_IN_PLACE if lasting and parameter.role != "const" else ""
        if (ordinal := device_of(value)) is None:
            return check(parameter, value, sizes, no_copy=in_place)
        if ordinal not in self._devices:
            raise parameter.error(f"is on GPU {ordinal}, which cannot run {self.manifest['target']}")
        library = Library.of(value, ordinal)
        stream = (self._leader if self._leader and self._leader.ordinal == ordinal else library).stream()
        view = library.view(parameter, value, stream)
        is_copy = bool(layout_fault(view, parameter.strided)) and not (in_place or parameter.written)
        if is_copy:
            view = library.view(parameter, library.contiguous(value), stream)
        reason = in_place or "an array on a GPU is used in place"
        argument = check(parameter, value, sizes, no_copy=reason, as_array=lambda *_: view)
        return argument._replace(storage=_OnDevice(ordinal, library, is_copy))

    def bind(self, arguments: Mapping[str, Any], lasting: bool = True) -> Self:
        bound = super().bind(arguments, lasting)
        device, _ = bound._place()
        for name in arguments:
            if lasting and self.parameters[name].role == "const":
                bound.checked[name] = _snapshot(bound.checked[name], device)
        return bound

    def _place(self) -> tuple[Device, Library | None]:
        """The device of the arrays that are on one, and the library of the first."""
        placed = {name: a.storage for name, a in self.checked.items() if isinstance(a.storage, _OnDevice)}
        first = next(iter(placed), None)
        for name, storage in placed.items():
            if first and storage.ordinal != placed[first].ordinal:
                raise ArgumentError(f"{name}: is on GPU {storage.ordinal}, and {first} on GPU {placed[first].ordinal}")
        libraries = (storage.library for storage in placed.values() if storage.library)
        return self._devices[placed[first].ordinal if first else min(self._devices)], next(libraries, None)

    def _leader_with(self, arguments: Mapping[str, Any]) -> Library | None:
        """The library that `_place` will find once these arguments have been added."""
        values = (arguments[name] for name in self.free if name in arguments)
        libraries = (Library.of(value, ordinal) for value in values if (ordinal := device_of(value)) is not None)
        return self._place()[1] or next(libraries, None)

    def _foreign(self, leader: Library | None) -> list[tuple[Library, CheckedArgument]]:
        """The device arrays of other libraries than the one whose stream is used."""
        placed = ((a.storage.library, a) for a in self.checked.values() if isinstance(a.storage, _OnDevice))
        return [(library, argument) for library, argument in placed if library and type(library) is not type(leader)]

    def function(self) -> Callable[..., Any]:
        """With every argument bound and on the device, all that a call has left to do is the launch."""
        if not all(isinstance(argument.storage, _OnDevice) for argument in self.checked.values()):
            return self.call
        if self.free:
            return _RepeatedCalls(self).call
        device, library = self._place()
        result = self.result()
        assert library  # dst is a bound device array, so it belongs to a library
        launch = self._launcher(device)
        foreign = self._foreign(library)

        def call(*args: Any, **kwargs: Any) -> Any:
            if args or kwargs:
                return self.call(*args, **kwargs)
            stream = library.stream()
            device.release_unused()
            _wait_for(foreign, stream)
            launch(stream)
            return result

        return call

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._complete(self.name_arguments(args, kwargs)))

    def _complete(self, arguments: Mapping[str, Any]) -> Self:
        """Bind the arguments of one call, and allocate the outputs that were not given."""
        caller = copy.copy(self)
        caller._leader = self._leader_with(arguments)
        bound = caller.bind(arguments, lasting=False)
        _, library = bound._place()
        for name, parameter in bound.free.items():
            shape = parameter.concrete_shape(bound.sizes)
            output = library.empty(parameter, shape) if library else np.empty(shape, parameter.dtype)
            bound.checked[name] = self.check(parameter, output, bound.sizes, lasting=False)
        return bound

    def _run(self, bound: Self) -> Any:
        device, library = bound._place()
        driver = device.driver
        stream = library.stream() if library else LEGACY_STREAM
        device.release_unused()
        _wait_for(self._foreign(library), stream)
        with device.current(), ExitStack() as cleanup:
            downloads = []
            for name, argument in bound.checked.items():
                if isinstance(argument.storage, _OnDevice):
                    continue
                if device.is_capturing(stream):  # each replay would copy from or to memory that is gone by then
                    raise argument.parameter.error("is on the host, and a CUDA graph can only capture device arrays")
                (view,) = argument.views
                is_read = argument.parameter.role != "output"
                # Page-locked memory would be read only when the stream gets there; a copy of ours is read at once.
                dense = view.copy(order="C") if is_read else np.empty(view.shape, view.dtype)
                address = device.allocate(max(dense.nbytes, dense.itemsize), stream)
                cleanup.callback(device.free, address, stream)
                if is_read:
                    driver.call("cuMemcpyHtoDAsync_v2", address, address_of(dense), dense.nbytes, stream)
                bound.checked[name] = argument._replace(slots=[address, *slots_of(argument.parameter, dense)[1:]])
                if argument.parameter.written:
                    downloads.append((view, dense, address))
            bound._launcher(device)(stream)
            if any(cast(_OnDevice, argument.storage).is_copy for _, argument in bound._foreign(library)):
                driver.call("cuStreamSynchronize", stream)  # the copy's library may reuse its memory at once
            for view, dense, address in downloads:
                driver.call("cuMemcpyDtoHAsync_v2", address_of(dense), address, dense.nbytes, stream)
                driver.call("cuStreamSynchronize", stream)
                view[...] = dense
        return bound.result()

    def _launcher(self, device: Device) -> Callable[[int], None]:
        """Make a function that launches the kernel on a given stream."""
        choice = launches.choose(self.manifest["launches"], self.checked, self.sizes)
        if choice.tiles > launches.MAX_BLOCKS:
            problem = f"too large: it takes {choice.tiles} blocks, and a GPU runs {launches.MAX_BLOCKS}"
            raise self.outputs[0].error(problem)
        if device.ordinal not in self._modules:
            self._modules.setdefault(device.ordinal, LoadedPtx(device, self._ptx, self.manifest["launches"]))
        function = self._modules[device.ordinal].functions[choice.launch["entry"]]
        return launches.starter(device, function, choice, self.block())


class _CheckedCall(NamedTuple):
    device: Device
    library: Library
    allocate: Callable[[], Any] | None  # dst, unless it is given or bound
    launchers: dict[Hashable, Callable[[int], None]]  # by the identity of the allocated dst, or else by None


class _RepeatedCalls:
    """Calls that skip the checks for arrays that lie exactly as those of an earlier call did.

    PyTorch and CuPy hand out the same few addresses again and again, so in a loop that is nearly every call.
    """

    def __init__(self, binding: GpuBinding) -> None:
        self._binding = binding
        self._known: dict[Hashable, _CheckedCall] = {}
        self._launchers = 0

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        binding = self._binding
        identities = tuple(map(identity, (*args, *kwargs.values())))
        if None in identities:
            return binding.call(*args, **kwargs)
        key = *kwargs, *identities
        known = self._known.get(key)
        new = known.allocate() if known and known.allocate else None
        launch = known.launchers.get(identity(new)) if known else None
        if not known or not launch:
            arguments = binding.name_arguments(args, kwargs)
            return self._learn(key, arguments if new is None else arguments | {"dst": new}, new is not None)
        known.device.release_unused()
        launch(known.library.stream())
        if new is not None:
            return new
        return kwargs["dst"] if "dst" in kwargs else binding.result()

    def _learn(self, key: Hashable, arguments: Mapping[str, Any], was_allocated: bool) -> Any:
        bound = self._binding._complete(arguments)
        device, library = bound._place()
        storages = [argument.storage for argument in bound.checked.values()]
        in_place = all(isinstance(storage, _OnDevice) and not storage.is_copy for storage in storages)
        if not library or not in_place or bound._foreign(library):
            return self._binding._run(bound)
        if self._launchers >= _REMEMBERED:
            self._known = {}
            self._launchers = 0
        dst = bound.checked["dst"]
        launch = bound._launcher(device)
        is_new = was_allocated or "dst" in bound.free
        allocate = partial(library.empty, dst.parameter, dst.views[0].shape) if is_new else None
        known = self._known.setdefault(key, _CheckedCall(device, library, allocate, {}))
        known.launchers[identity(dst.given) if is_new else None] = launch
        self._launchers += 1
        device.release_unused()
        launch(library.stream())
        return dst.given


def _wait_for(bound: list[tuple[Library, CheckedArgument]], stream: int) -> None:
    """Exporting an array again makes the stream wait for what its library has queued since it was bound."""
    for library, argument in bound:
        library.view(argument.parameter, argument.given, stream)


def _snapshot(argument: CheckedArgument, device: Device) -> CheckedArgument:
    """Copy a const argument, as it is now, into device memory of its own."""
    driver = device.driver
    library = argument.storage.library if isinstance(argument.storage, _OnDevice) else None
    array = argument.views[0] if library else np.asarray(argument.views[0], order="C")
    stream = library.stream() if library else LEGACY_STREAM
    low, high = extent_of(array)
    start, *strides = slots_of(argument.parameter, array)
    own = _OnDevice(device.ordinal, None)
    with device.current():
        if any(map(device.is_capturing, current_streams(device.ordinal))):
            raise argument.parameter.error("is const, and must be bound before a CUDA graph's capture begins")
        address = device.allocate(max(high - low, array.itemsize), stream)
        device.release_with(own, lambda: device.free(address))
        driver.call("cuMemcpyDtoDAsync_v2" if library else "cuMemcpyHtoDAsync_v2", address, low, high - low, stream)
        driver.call("cuStreamSynchronize", stream)  # so that any stream may use it
    return CheckedArgument(argument.parameter, None, [], [address + start - low, *strides], own)
