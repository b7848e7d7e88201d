"""A model behind ONNX Runtime's methods and errors."""

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from weldnn.api.model.signature import Metadata, TensorInfo
from weldnn.core.errors import ArgumentError, ArgumentTypeError, ModelError
from weldnn.onnx import load
from weldnn.onnx.network import NotOnnxError
from weldnn.ort.binding import IOBinding
from weldnn.ort.capi import onnxruntime_pybind11_state as errors
from weldnn.ort.devices import PROVIDER, get_available_providers
from weldnn.ort.options import RunOptions, SessionOptions
from weldnn.ort.value import OrtValue

Providers = Sequence[str | tuple[str, Any]] | None


class InferenceSession:
    """Runs an ONNX model. It wraps a `Model`, so that a subclass's names cannot clash with it."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: object = None,
        **kwargs: object,
    ) -> None:
        self.__options = sess_options or SessionOptions()
        _warn_of_others(providers)
        threads = self.__options.intra_op_num_threads
        # Private in ONNX Runtime too, but optimum and others read it.
        is_path = isinstance(path_or_bytes, str | os.PathLike)
        self._model_path = os.fspath(path_or_bytes) if is_path else None
        try:
            self.__model = load(
                path_or_bytes, self.__options, threads=threads if threads > 0 else None
            )
        except FileNotFoundError as error:
            raise errors.NoSuchFile(error.errno, error.strerror, error.filename) from None
        except NotOnnxError as error:
            raise errors.InvalidProtobuf(*error.args) from None
        except ModelError as error:
            raise errors.InvalidGraph(*error.args) from None
        except ArgumentError as error:
            raise errors.InvalidArgument(*error.args) from None

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        try:
            return self.__model.run(output_names, input_feed, run_options)
        except (ArgumentError, ArgumentTypeError) as error:
            raise errors.InvalidArgument(*error.args) from None
        except ModelError as error:
            raise errors.RuntimeException(*error.args) from None

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which calls `callback(results, user_data, error_text)`."""
        feeds = dict(input_feed)

        def serve() -> None:
            try:
                results, message = InferenceSession.run(self, output_names, feeds, run_options), ""
            except Exception as error:  # noqa: BLE001  (the caller is waiting for the callback)
                results, message = [], str(error) or type(error).__name__
            callback(results, user_data, message)

        threading.Thread(target=serve).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: value.numpy() for name, value in input_dict_ort_values.items()}
        return [*map(OrtValue, InferenceSession.run(self, output_names, feeds, run_options))]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        # A subclass's own `run` may well call this method.
        iobinding._run(partial(InferenceSession.run, self, run_options=run_options))

    def get_inputs(self) -> list[TensorInfo]:
        return self.__model.get_inputs()

    def get_outputs(self) -> list[TensorInfo]:
        return self.__model.get_outputs()

    def get_overridable_initializers(self) -> list[TensorInfo]:
        return self.__model.get_overridable_initializers()

    def get_modelmeta(self) -> Metadata:
        return self.__model.get_modelmeta()

    def get_session_options(self) -> SessionOptions:
        return self.__options

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {PROVIDER: {}}

    def set_providers(self, providers: Providers = None, provider_options: object = None) -> None:
        _warn_of_others(providers)

    def enable_fallback(self) -> None:
        """Does nothing: there is no other provider."""

    def disable_fallback(self) -> None:
        """Does nothing: there is no other provider."""

    def end_profiling(self) -> str:
        """Return an empty file name, since no profile is written."""
        return ""


def _warn_of_others(providers: Providers) -> None:
    """Warn of any provider but the CPU's. Like ONNX Runtime, the session then uses the CPU."""
    for provider in providers or ():
        if (name := provider if isinstance(provider, str) else provider[0]) != PROVIDER:
            warnings.warn(f"weldnn has no {name}, and uses {PROVIDER}", stacklevel=3)
