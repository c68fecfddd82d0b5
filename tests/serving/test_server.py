"""The server and its client, on loopback."""

import json
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import deftly
import deftly_runtime
from deftly.errors import InputError
from deftly_runtime.protocol import pack_message, unpack_message
from deftly_runtime.simulated import SimulatedLatencyExecutor
from toy_simulator import Reach
from toys import generate_reach_episodes

STATE = np.float32([[0.1, 0.2, 0.6, -0.5]] * 2)


@pytest.fixture(scope="module")
def server(reach_file):
    with deftly.Server(deftly.load(reach_file), port=0) as policy_server:
        yield policy_server


def send_message(server, message, **options):
    with connect(server.address, proxy=None, **options) as client:
        client.recv()
        client.send(message)
        if isinstance(reply := client.recv(), str):
            with pytest.raises(ConnectionClosed, match="1011"):
                client.recv()
            return reply
        return unpack_message(reply)


def fetch_path(server, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{server.port}{path}") as response:
        return response.read()


def encode_array(values, **changes):
    record = {b"__ndarray__": True, b"data": values.tobytes(), b"dtype": values.dtype.str, b"shape": values.shape}
    return record | {name.encode(): value for name, value in changes.items()}


def test_openpi_request_gets_openpi_reply(server, reach_file):
    noise = np.ones((8, 2))
    with connect(server.address, proxy=None) as client:
        metadata = msgpack.unpackb(client.recv())
        assert [metadata[key] for key in ("action_horizon", "action_dim", "n_obs")] == [4, 2, 2]
        assert metadata["deftly"]["version"] == 2
        client.send(
            msgpack.packb(
                {"state": encode_array(STATE.astype(float)), "noise": encode_array(noise), "prompt": "server"}
            )
        )
        reply = msgpack.unpackb(client.recv())
    actions = np.frombuffer(reply["actions"][b"data"], reply["actions"][b"dtype"]).reshape(reply["actions"][b"shape"])
    np.testing.assert_allclose(
        actions, deftly_runtime.load(reach_file).predict({"state": STATE[None]}, noise[None])[0], atol=1e-6
    )
    assert reply["server_timing"]["infer_ms"] > 0
    assert fetch_path(server, "/healthz") == b"OK\n"
    assert json.loads(fetch_path(server, "/metrics"))["infer_ms"]["p50"] > 0


@pytest.mark.parametrize(
    ("message", "reply"),
    [
        (pack_message({"state": STATE[0]}), "'state' is a single frame"),
        (pack_message({"state": STATE[0]}), "--n-obs 1"),
        (pack_message({"state": STATE * 57}), "state[0] is 5.7"),
        (pack_message({"state": STATE * np.nan}), "not finite"),
        (pack_message({"joints": STATE}), "'state' is missing"),
        (pack_message({"state": STATE, "prefix": np.zeros((8, 2))}), "together"),
        (pack_message({"state": [["a"] * 4] * 2}), "not an array of numbers"),
        (msgpack.packb({"state": encode_array(STATE, dtype="|O")}), "invalid dtype"),
        (msgpack.packb({"state": encode_array(STATE, shape=[10**9, 10**9])}), "not msgpack with NumPy"),
        (msgpack.packb({"state": [[{}] * 1000] * 1000}), "values outside arrays"),
        (msgpack.packb([1]), "must be a map"),
        (b"\xc1", "not msgpack"),
        ("hello", "text frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_gets_error_message(server, message, reply):
    assert reply in send_message(server, message)


@given(st.binary(max_size=8), st.integers(0, 70))
def test_corrupt_message_decodes_or_raises_input_error(corruption, offset):
    message = pack_message({"state": STATE})
    try:
        assert isinstance(unpack_message(message[:offset] + corruption + message[offset + len(corruption) :]), dict)
    except InputError as error:
        assert "message" in str(error) or "dtype" in str(error)


def test_concurrent_clients_are_isolated(server):
    def run_client(index):
        policy = deftly.connect(server.address)
        state = np.float32([index / 10 - 0.4, 0, 0.5, 0.5])
        history = {"state": np.tile(state, (1, 2, 1))}
        noise = np.zeros((1, 8, 2))
        first = policy.predict(history, noise)
        return abs(first[0, 0, 0] - state[0]) < 0.13 and all(
            (policy.predict(history, noise) == first).all() for _ in range(20)
        )

    with ThreadPoolExecutor(8) as pool, socket.create_connection(("127.0.0.1", server.port)):  # an idle connection
        results = pool.map(run_client, range(8))
        with pytest.raises(ConnectionClosed):
            send_message(server, bytes(server.max_bytes + 1))
        with connect(server.address, proxy=None) as dropped:
            dropped.socket.sendall(b"\x82\xfe\x10\x00half a frame")
            dropped.socket.shutdown(socket.SHUT_RDWR)
        assert all(results)


def test_api_key_is_enforced_and_browsers_are_rejected(server, reach_file, monkeypatch):
    monkeypatch.delenv("DEFTLY_API_KEY", raising=False)
    for host in ("0.0.0.0", ""):
        with pytest.raises(InputError, match="DEFTLY_API_KEY"):
            deftly.serve(reach_file, host=host)
    with pytest.raises(InvalidStatus, match="403"):
        send_message(server, b"", origin="https://example.org")
    with deftly.Server(deftly.load(reach_file), port=0, api_key="test-key", max_step=0.01) as keyed_server:
        for key in (None, "wrong"):
            with pytest.raises(ConnectionError, match="401"):
                deftly.connect(keyed_server.address, api_key=key)
        assert deftly.connect(keyed_server.address, api_key="test-key").guard.step.tolist() == [0.01, 0.01]
        headers = {"Authorization": "Api-Key test-key"}
        actions = send_message(keyed_server, pack_message({"state": STATE}), additional_headers=headers)["actions"]
        assert np.abs(np.diff([STATE[0, :2], *actions], axis=0)).max() == pytest.approx(0.01, abs=1e-6)


def test_controller_runs_against_serve_command_and_holds_after_shutdown(reach_file):
    command = [sys.executable, "-m", "deftly", "serve", reach_file, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = process.stderr.readline().split(" at ")[1].split(". ")[0]
            executor = SimulatedLatencyExecutor(lambda: 1)
            controller = deftly.Controller(deftly.connect(address), executor=executor)
            env = Reach()
            state, _ = env.reset(seed=1)
            for _ in range(30):
                state, *_, info = env.step(controller.step({"state": state}))
                executor.tick()
        finally:
            process.terminate()
        assert json.loads(process.communicate(timeout=20)[0])["errors"] == 0
    assert info["is_success"]
    assert controller.is_blending
    for _ in range(10):
        controller.step({"state": state})
        executor.tick()
    assert "No reply" in controller.holding


def test_reply_continues_previous_reply_unless_tracking_error_is_large(reach_file):
    def request_actions(position):
        client.send(pack_message({"state": np.float32([[*position, 0.9, 0]] * 2)}))
        return unpack_message(client.recv())["actions"]

    with (
        deftly.Server(deftly.load(reach_file), port=0, max_step=0.01) as server,
        connect(server.address, proxy=None) as client,
    ):
        client.recv()
        first = request_actions([0, 0])
        lagging = request_actions([0.01, 0])
        after_reset = request_actions([-0.8, 0])
    assert [first[0, 0], lagging[0, 0], after_reset[0, 0]] == pytest.approx([0.01, 0.05, -0.79], abs=1e-6)


def test_client_enforces_constraints_of_served_policy(reach_run):
    constrained = deftly.constrain(reach_run, "state[0:2]", keep_out=[[0, 0, 0.25]], data=generate_reach_episodes())
    with deftly.Server(constrained, port=0) as server:
        executor = SimulatedLatencyExecutor(lambda: 3)
        controller = deftly.Controller(deftly.connect(server.address), executor=executor)
        controller.reset(seed=0)
        positions = [np.array([-0.5, 0.02])]
        for _ in range(40):
            positions.append(controller.step({"state": [*positions[-1], 0.6, 0]}))
            executor.tick()
    assert np.linalg.norm(positions, axis=1).min() >= 0.25
    assert positions[-1] == pytest.approx([0.6, 0], abs=0.1)


def test_close_before_serving_releases_port(reach_file):
    server = deftly.Server(deftly.load(reach_file), port=0)
    server.close()
    socket.create_server(("127.0.0.1", int(server.address.rpartition(":")[2]))).close()
