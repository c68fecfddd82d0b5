"""Serves a policy over openpi's websocket protocol. With a thread per connection, a slow client delays no other."""

import hmac
import ipaddress
import json
import logging
import math
import os
import socket
import threading
import time
from collections import Counter, deque
from contextlib import suppress
from http import HTTPStatus
from typing import Any, Self

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.http11 import Request, Response
from websockets.sync import server

from deftly.console import log_message
from deftly.errors import DeftlyError, InputError, require, require_range
from deftly.files import StrPath
from deftly.inference.loading import load
from deftly.serving.requests import Session
from deftly_runtime import metadata
from deftly_runtime.client import API_KEY_VARIABLE
from deftly_runtime.guard import Guard
from deftly_runtime.guarded_policy import pop_limits, validate_limits
from deftly_runtime.policy import Policy
from deftly_runtime.protocol import pack_message, unpack_message

MAX_CLIENTS = 64
MAX_EXTRA_BYTES = 16 * 2**20
"""The size limit of a request, in addition to the size of the policy's observations."""
LATENCY_WINDOW_SIZE = 4096

# websockets logs every health check as a failed handshake.
_websocket_logger = logging.Logger("deftly.server", logging.CRITICAL)


class Server:
    """A policy server. The constructor binds the socket; as a context manager, it serves in a background thread.

    Args:
        policy: From `load`, `steer` or `constrain`.
        host: An address other than loopback requires `api_key`.
        port: 0 selects a free port.
        api_key: By default ``$DEFTLY_API_KEY``.
        guard: False returns actions unclipped.
        limits: Options of `Guard`.

    Raises:
        InputError: The address cannot be bound, a required `api_key` is missing, or the guard cannot be built.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        host: str = "127.0.0.1",
        port: int = 8000,
        api_key: str | None = None,
        guard: bool = True,
        **limits: Any,
    ) -> None:
        self._api_key = api_key or os.environ.get(API_KEY_VARIABLE)
        family, socket_address = _resolve_address(host, port, self._api_key)
        validate_limits(guard, limits)
        self.policy = policy
        self.guard = Guard(policy, **limits) if guard else None
        spec, statistics = self.guard.get_limits() if self.guard else (policy.spec, policy.dataset_statistics())
        self._metadata_message = pack_message(
            {
                "action_horizon": spec.n_executed,
                "action_dim": len(spec.actions),
                "n_obs": spec.n_obs,
                "blends": policy.prepare_blending(),
                "constrained": policy.projection is not None,
                metadata.KEY: metadata.encode_metadata(spec, statistics),
            }
        )
        self.max_bytes = MAX_EXTRA_BYTES + 4 * spec.n_obs * sum(map(math.prod, spec.observations.values()))
        self._lock = threading.Lock()
        self._counts = Counter[str]()
        self._latencies_ms: deque[float] = deque(maxlen=LATENCY_WINDOW_SIZE)
        self._clients: set[server.ServerConnection] = set()
        self._has_served = False
        try:
            listener = socket.create_server(socket_address, family=family)
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port.") from None
        self.port: int = listener.getsockname()[1]
        self.address = f"ws://{f'[{host}]' if ':' in host else host}:{self.port}"
        self._server = server.serve(
            self._handle_connection,
            sock=listener,
            process_request=self._handle_http_request,
            compression=None,
            max_size=self.max_bytes,
            max_queue=2,
            close_timeout=1,
            logger=_websocket_logger,
        )

    def _handle_http_request(self, connection: server.ServerConnection, request: Request) -> Response | None:
        """Return an HTTP response, or None to continue with the websocket handshake."""
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        # A web page can reach loopback through its visitor's browser, which always sends the Origin header.
        if "Origin" in request.headers:
            return connection.respond(HTTPStatus.FORBIDDEN, "Browsers are not served.\n")
        authorization = " ".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if self._api_key and not hmac.compare_digest(authorization, f"Api-Key {self._api_key}".encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header Authorization: Api-Key KEY.\n")
        if request.path == "/metrics":
            return connection.respond(HTTPStatus.OK, json.dumps(self.metrics()))
        if len(self._clients) >= MAX_CLIENTS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, f"{MAX_CLIENTS} clients are connected.\n")
        return None

    def _handle_connection(self, connection: server.ServerConnection) -> None:
        with self._lock:
            self._clients.add(connection)
        try:
            session = Session(self.policy, self.guard)
            connection.send(self._metadata_message)
            for message in connection:
                start = time.perf_counter()
                reply = session.handle_request(unpack_message(message))
                latency_ms = 1000 * (time.perf_counter() - start)
                with self._lock:
                    self._counts["requests"] += 1
                    self._latencies_ms.append(latency_ms)
                connection.send(pack_message(reply | {"server_timing": {"infer_ms": latency_ms}}))
        except ConnectionClosed:
            pass
        except Exception as error:  # an error closes only this connection
            with self._lock:
                self._counts["errors"] += 1
            is_user_facing = isinstance(error, DeftlyError)
            text = str(error)[:1000] if is_user_facing else f"The request failed: {type(error).__name__}."
            log_message(f"Rejected a request: {text}")
            with suppress(ConnectionClosed):
                connection.send(text)
                connection.close(CloseCode.INTERNAL_ERROR)
        finally:
            with self._lock:
                self._clients.remove(connection)

    def metrics(self) -> dict[str, Any]:
        """Return the counts of requests, errors and connected clients, and recent latency percentiles in ms."""
        with self._lock:
            samples = list(self._latencies_ms)
            counts = {name: self._counts[name] for name in ("requests", "errors")}
        latency = dict(zip(("p50", "p99"), np.percentile(samples, [50, 99]).tolist(), strict=True)) if samples else None
        return {**counts, "clients": len(self._clients), "infer_ms": latency}

    def serve_forever(self) -> None:
        self._has_served = True
        try:
            self._server.serve_forever()
        finally:
            self.close()

    def close(self) -> None:
        if not self._has_served:  # shutdown would wait for a loop that never began
            self._server.socket.close()
            return
        self._server.shutdown()
        with self._lock:
            clients = list(self._clients)
        for client in clients:
            client.close(CloseCode.GOING_AWAY)

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)
        self._has_served = True
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
        self._thread.join()


def _resolve_address(host: str, port: int, api_key: str | None) -> tuple[socket.AddressFamily, Any]:
    """Return the address to bind. The loopback check applies to the resolved address, not to `host`."""
    require_range("port", port, 0, 65535)
    try:
        family, *_, socket_address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InputError(f"The host {host!r} is not an address of this machine.") from None
    require(
        api_key or ipaddress.ip_address(socket_address[0]).is_loopback,
        f"On {host!r}, anyone on the network could use the policy. "
        f"Set a key in ${API_KEY_VARIABLE}, or with --api-key.",
    )
    return family, socket_address


def serve(
    run: StrPath,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    guard: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """Load a policy and serve it until Ctrl-C.

    Args:
        run: Any path that `load` accepts.
        host, port, api_key, guard: As for `Server`.
        options: Options of `load` and `Guard`.

    Returns:
        The final `Server.metrics`.

    Raises:
        InputError: The policy cannot be loaded, or `Server` rejects an argument.
    """
    _resolve_address(host, port, api_key or os.environ.get(API_KEY_VARIABLE))  # fails early, since loading is slow
    limits = pop_limits(options)
    policy_server = Server(load(run, **options), host=host, port=port, api_key=api_key, guard=guard, **limits)
    with suppress(KeyboardInterrupt):
        log_message(f"Serving {run} at {policy_server.address}. Stop with Ctrl-C.")
        log_message(str(policy_server.guard or "The guard is off: no action is clipped."))
        policy_server.serve_forever()
    return policy_server.metrics()
