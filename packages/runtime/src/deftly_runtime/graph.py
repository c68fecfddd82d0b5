"""Runs an ONNX graph with onnxruntime."""

from collections.abc import Mapping

import onnxruntime

from deftly_runtime.cores import get_usable_core_count
from deftly_runtime.errors import InputError, require, require_choice
from deftly_runtime.specs import Array

onnxruntime.disable_telemetry_events()

PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
    "coreml": ["CoreMLExecutionProvider"],
}
"""The execution providers of each device. The CPU runs any operator that they lack."""
MIN_MULTITHREADED_BYTES = 16 * 2**20
"""Smaller graphs run on one thread, which leaves the other cores to the robot's own software."""


class DamagedGraphError(InputError):
    """onnxruntime cannot load the bytes."""


class Graph:
    """Maps named inputs to the last output of a serialized ONNX model."""

    def __init__(self, model: bytes, threads: int | None = None, device: str = "cpu") -> None:
        require_choice("device", device, PROVIDERS)
        provider = PROVIDERS[device][0]
        require(
            provider in onnxruntime.get_available_providers(),
            f"device={device!r} needs onnxruntime's {provider}, and this build has only "
            f"{', '.join(onnxruntime.get_available_providers())}. For NVIDIA GPUs, install onnxruntime-gpu instead.",
        )
        self.model = model
        self.device = device
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or (
            1 if len(model) < MIN_MULTITHREADED_BYTES else get_usable_core_count()
        )
        options.log_severity_level = 3
        try:
            self._session = onnxruntime.InferenceSession(model, options, providers=PROVIDERS[device])
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise DamagedGraphError(f"The compiled graph cannot be loaded: {error}") from error
        # If a provider's libraries are missing, onnxruntime continues with the next one.
        require(provider in self._session.get_providers(), f"onnxruntime could not start its {provider}.")
        self._outputs = [self._session.get_outputs()[-1].name]
        self.inputs = [node.name for node in self._session.get_inputs()]
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, inputs: Mapping[str, Array]) -> Array:
        return self._session.run(self._outputs, inputs)[0]

    def __reduce__(self) -> tuple[type, tuple[bytes, int, str]]:
        """Pickle with one thread, since the copy runs in one of several worker processes."""
        return Graph, (self.model, 1, self.device)
