"""Who answers for one of ONNX Runtime's sessions: ours while it can, and otherwise ONNX Runtime itself."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np

from kernelgen_client import system
from kernelgen_client.errors import ArgumentError, KernelgenError, MissingInputError, TerminatedError
from kernelgen_client.onnx.binding import IOBinding, OrtValue
from kernelgen_client.onnx.calls import Callback, start_call
from kernelgen_client.onnx.session import InferenceSession
from kernelgen_client.onnx.switching.peer import PeerSession

Names = Sequence[str] | None
OpenOwn = Callable[[Callable[[], None]], InferenceSession]  # it calls its argument once the model has been read

adapted: WeakSet[Any] = WeakSet()  # ONNX Runtime's RunOptions that have a LoRA adapter
_builders: WeakSet[threading.Thread] = WeakSet()


def _wait_for_builds() -> None:
    """A child would lack the building threads, and might inherit locks that they hold."""
    if threading.current_thread() not in _builders:
        for thread in list(_builders):
            thread.join()


system.before_fork(_wait_for_builds)


def _start_building(build: Callable[[], None]) -> None:
    thread = threading.Thread(target=build, name="kernelgen-build", daemon=True)
    thread.start()
    _builders.add(thread)


def their_value(runtime: Any, value: Any) -> Any:
    """ONNX Runtime's own OrtValue, for an array or for one of ours."""
    if isinstance(value, runtime.OrtValue):
        return value
    array = value.numpy() if isinstance(value, OrtValue) else value
    if not isinstance(array, np.ndarray) or array.dtype.kind in "OU":  # it cannot make one of maps or text
        return OrtValue(array)
    if array.dtype.kind == "V":  # NumPy has no bf16 of its own
        return runtime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view("u2"), OrtValue(array).element_type())
    return runtime.OrtValue.ortvalue_from_numpy(array)


class Switch:
    """It has the methods of ONNX Runtime's session. Once that answers a call which ours refused, it answers all."""

    def __init__(self, peer: PeerSession) -> None:
        self.peer = peer
        self.own: InferenceSession | None = None
        self.has_given_way = False
        self._is_on_trial = False  # whether ours is yet to be built, at its first call
        self._unbuilt: InferenceSession | None = None  # such a one in the background, which waits for a feed

    def serve(self, own: InferenceSession) -> None:
        """If only its first call will show whether ours can run, the peer is opened while the file is still there."""
        self.own = own
        self._is_on_trial = not own.variants.programs
        if self._is_on_trial:
            self.peer.open()
        else:
            self.peer.close()

    def serve_when_built(self, open_own: OpenOwn) -> None:
        """Returns once the model has been read, so that the program is free to change its file and its options."""
        is_read = threading.Event()

        def build() -> None:
            self._try_in_background(lambda: open_own(is_read.set))
            is_read.set()

        self.peer.open()
        _start_building(build)
        is_read.wait()

    def _try_in_background(self, make: Callable[[], InferenceSession]) -> None:
        try:
            own = make()
        except Exception as error:
            if threading.main_thread().is_alive():  # at exit, the embedded service goes first
                self.give_way(error)
            return
        if not own.variants.programs:
            self._unbuilt = own
        elif not self.has_given_way:
            self.serve(own)

    def give_way(self, reason: object) -> None:
        if not self.has_given_way:
            self.has_given_way = True
            self.peer.announce(reason)
        self.own = self._unbuilt = None
        self._is_on_trial = False

    def method(self, name: str) -> Any:
        if hasattr(Switch, name):
            return getattr(self, name)
        return getattr(self.own, name, None) or getattr(self.peer.open(), name)

    def run(self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        own = self.own
        if own is None:
            return self._run_on_peer(output_names, input_feed, run_options)
        try:
            if run_options is not None and run_options in adapted:
                raise KernelgenError("the call has a LoRA adapter")
            outputs = own.run(output_names, input_feed, run_options)
        except MissingInputError:
            raise
        except KernelgenError as error:
            if isinstance(error, TerminatedError) or not self.peer.is_available():
                kind = "InvalidArgument" if isinstance(error, ArgumentError) else "Fail"
                raise self.peer.error(kind, error) from error
            reason = str(error)
        else:
            if self._is_on_trial:
                self._is_on_trial = False
                self.peer.close()
            return outputs
        # If the feed is at fault, the program gets ONNX Runtime's own error, and our session goes on.
        answer: list[Any] = self.peer.open().run(output_names, input_feed, run_options)
        self.give_way(reason)
        return answer

    def _run_on_peer(self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        session = self.peer.session
        if self.own:  # it has just taken over
            return self.run(output_names, input_feed, run_options)
        outputs: list[Any] = (session or self.peer.open()).run(output_names, input_feed, run_options)
        if own := self._unbuilt:
            self._unbuilt = None
            feeds = {name: np.array(x) if isinstance(x, np.ndarray) else x for name, x in input_feed.items()}
            _start_building(partial(self._try_in_background, partial(_after_a_call, own, feeds)))
        return outputs

    def run_async(
        self, output_names: Names, input_feed: Any, callback: Callback, user_data: Any, run_options: Any = None
    ) -> None:
        feeds = dict(input_feed)
        if own := self.own:
            own.variants.check_names(feeds)
        start_call(partial(self.run, output_names, feeds, run_options), callback, user_data)

    def run_with_ort_values(self, output_names: Names, input_dict_ort_values: Any, run_options: Any = None) -> Any:
        outputs = self.method("get_outputs")()
        kinds = [x.type for x in outputs if not output_names or x.name in output_names]
        if self.has_given_way or any(not kind.startswith("tensor") or "string" in kind for kind in kinds):
            return self.peer.open().run_with_ort_values(output_names, input_dict_ort_values, run_options)
        return [their_value(self.peer.runtime, x) for x in self.run(output_names, input_dict_ort_values, run_options)]

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, IOBinding):
            self.peer.open().run_with_iobinding(iobinding, run_options)
            return
        errors = self.peer.runtime.capi.onnxruntime_pybind11_state
        try:
            iobinding.run(partial(self.run, run_options=run_options))
        except (errors.Fail, errors.InvalidArgument, errors.RuntimeException) as error:
            raise RuntimeError(f"Error in execution: {error}") from error

    def create_ortvalue_from_shape_and_type(self, *arguments: Any, **options: Any) -> Any:
        if self.has_given_way:
            return self.peer.open().create_ortvalue_from_shape_and_type(*arguments, **options)
        return self.peer.runtime.OrtValue.ortvalue_from_shape_and_type(*arguments, **options)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        if self.has_given_way or wants_another_provider(self.peer.runtime, providers):
            session = self.peer.open()
            session.set_providers(providers, provider_options)
            if provider := other_provider_of(session):
                self.give_way(f"it was moved to {provider}")

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle an InferenceSession; pass the model's path, and open another")


def _after_a_call(own: InferenceSession, feeds: Mapping[str, Any]) -> InferenceSession:
    own.run(None, feeds)
    return own


# Azure's provider comes with every build, and runs only operators of its own.
_NO_ACCELERATORS = ("CPUExecutionProvider", "AzureExecutionProvider")


def wants_another_provider(runtime: Any, providers: Any) -> bool:
    """Whether a provider that this build of ONNX Runtime has is preferred to the CPU."""
    available = runtime.get_available_providers()
    for provider in providers or ():
        name = provider[0] if isinstance(provider, tuple | list) else provider
        if name == "CPUExecutionProvider":
            break
        if name in available and name not in _NO_ACCELERATORS:
            return True
    return False


def other_provider_of(session: Any) -> str | None:
    """The accelerator that the session really got. A build for GPUs lists its providers even where there is no GPU."""
    return next((name for name in session.get_providers() if name not in _NO_ACCELERATORS), None)
