"""The client of `deftly serve`. It requires the extra `client`."""

import os
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from websockets.exceptions import WebSocketException
from websockets.sync import client

from deftly_runtime import metadata
from deftly_runtime.errors import DeftlyError, InputError, require
from deftly_runtime.guarded_policy import guard_policy
from deftly_runtime.instructions import Instructions
from deftly_runtime.policy import NOISE, Policy
from deftly_runtime.protocol import (
    EMBED_INSTRUCTION_KEY,
    FULL_HORIZON_KEY,
    PROJECT_PLAN_KEY,
    pack_message,
    unpack_message,
)
from deftly_runtime.specs import Array

API_KEY_VARIABLE = "DEFTLY_API_KEY"


class UnreachableError(DeftlyError, ConnectionError):
    """The server did not reply."""


class RemoteEngine:
    """An `Engine` that queries a server. It reconnects after any failure, so a late reply is never misattributed."""

    def __init__(self, address: str, api_key: str | None, timeout: float) -> None:
        self.address = address if "://" in address else f"ws://{address}"
        self.timeout = timeout
        self._headers = {"Authorization": f"Api-Key {api_key}"} if api_key else {}
        self._socket: client.ClientConnection | None = None
        self._lock = threading.Lock()
        self._exit_stack = ExitStack()
        self.metadata: dict[str, Any] = {}
        self.send_request(None)
        require(metadata.KEY in self.metadata, f"{self.address} is not a deftly server.")
        self.spec, self.dataset_statistics = metadata.decode_metadata(self.metadata[metadata.KEY])

    def _ensure_connected(self) -> client.ClientConnection:
        if self._socket is None:
            connection = client.connect(
                self.address,
                additional_headers=self._headers,
                compression=None,
                proxy=None,
                max_size=2**24,
                open_timeout=self.timeout,
                close_timeout=0.1,
            )
            self._socket = self._exit_stack.enter_context(connection)
            server_metadata = unpack_message(self._socket.recv(self.timeout))
            require(
                self.metadata in ({}, server_metadata), f"{self.address} now serves another policy. Call connect again."
            )
            self.metadata = server_metadata
        return self._socket

    def send_request(self, request: Mapping[str, Any] | None) -> dict[str, Any]:
        """Send `request` and return the reply. None only opens the connection."""
        with self._lock:
            try:
                socket = self._ensure_connected()
                if request is None:
                    return {}
                socket.send(pack_message(request))
                if isinstance(reply := socket.recv(self.timeout), str):
                    raise InputError(f"The server rejected the request: {reply}")
                return unpack_message(reply)
            except BaseException as error:
                self.close()
                if isinstance(error, OSError | WebSocketException):
                    raise UnreachableError(f"No reply from {self.address}: {error}") from None
                raise

    def __call__(self, inputs: Mapping[str, Array]) -> Array:
        chunks = []
        for row in range(inputs[NOISE].shape[-3]):
            request: dict[str, Any] = {key: values[row] for key, values in inputs.items() if key != NOISE}
            request |= {key: request[key][-1] for key, modality in self.spec.modalities.items() if modality.frames == 1}
            request |= {NOISE: inputs[NOISE][..., row, :, :], FULL_HORIZON_KEY: True}
            chunks.append(self.send_request(request)["actions"])
        return np.stack(chunks)

    def project_plan(
        self, history: Mapping[str, Array], plan: Array, bounds: Array, previous: Array, max_steps: Array
    ) -> Array:
        """Run a constrained policy's `Projection` on the server."""
        vectors = {key: frames for key, frames in history.items() if key not in self.spec.modalities}
        request = vectors | {PROJECT_PLAN_KEY: plan, "bounds": bounds, "previous": previous, "steps": max_steps}
        return self.send_request(request)["actions"]

    def close(self) -> None:
        self._socket = None
        self._exit_stack.close()


def connect(
    address: str = "127.0.0.1:8000",
    *,
    api_key: str | None = None,
    timeout: float = 5.0,
    seed: int | None = None,
    guard: bool = True,
    realtime: bool = True,
    **limits: Any,
) -> Policy:
    """Connect to a served policy.

    Args:
        address: HOST:PORT, or a ws:// or wss:// address.
        api_key: By default ``$DEFTLY_API_KEY``.
        timeout: Seconds to wait for a reply.
        seed: Seeds the sampling noise.
        guard: False disables the client's own guard. The server's still applies.
        realtime: `act` blocks if it is called faster than the control rate. Set it to False in a simulator.
        limits: Options of `Guard`.

    Returns:
        A policy with the interface of a local one.

    Raises:
        ConnectionError: The server is unreachable, or rejects `api_key`.
        InputError: The server is not a compatible deftly server, or `limits` are invalid.
    """
    remote = RemoteEngine(address, api_key or os.environ.get(API_KEY_VARIABLE), timeout)
    policy = Policy(
        remote.spec,
        remote,
        seed,
        instructions=Instructions(lambda text: remote.send_request({EMBED_INSTRUCTION_KEY: text})["vector"]),
        blending=(lambda: remote) if remote.metadata["blends"] else None,
        dataset_statistics=lambda: remote.dataset_statistics,
        projection=remote.project_plan if remote.metadata.get("constrained") else None,
    )
    return guard_policy(policy, guard, limits, realtime)
