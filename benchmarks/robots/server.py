"""`deftly serve` on loopback. The part `overhead` requires an idle machine, and `openpi` requires openpi-client."""

import json
import re
import socket
import subprocess
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import deftly
from benchmarks.common import DEFTLY_COMMAND, build_parser, format_rate, write_table
from deftly.envs.registry import find_task
from deftly.envs.rollout import get_episode_seeds
from deftly_runtime.client import RemoteEngine
from deftly_runtime.guarded_policy import guard_policy

PARTS = ["overhead", "soak", "openpi"]
parser = build_parser(__doc__, "run")
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="a subset writes no results file")
parser.add_argument("--image-run", type=Path, help="a run with cameras, whose overhead is measured too")
parser.add_argument("--minutes", type=float, default=10, help="duration of the soak test")
args = parser.parse_args()


@contextmanager
def start_server(run):
    """Serve `run` in a subprocess, and yield the server's address and process ID."""
    command = [*DEFTLY_COMMAND, "serve", run, "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"ws://[\d.]+:\d+", process.stderr.readline())[0], process.pid
        finally:
            process.terminate()
        print("Server statistics:", json.loads(process.communicate()[0]))


def sample_history(policy, rng):
    spec = policy.spec
    ranges = policy.dataset_statistics().vectors
    observation = {key: rng.uniform(bounds.low, bounds.high).astype(np.float32) for key, bounds in ranges.items()}
    observation |= {key: modality.example(spec.observations[key], rng) for key, modality in spec.modalities.items()}
    return {key: np.stack([value] * spec.n_obs) for key, value in observation.items()}


def add_batch_axis(history):
    return {key: value[None] for key, value in history.items()}


def measure_overhead(run):
    policy = deftly.load(run)
    history = sample_history(policy, np.random.default_rng(0))
    request = history | {
        key: history[key][-1] for key, modality in policy.spec.modalities.items() if modality.frames == 1
    }
    durations_ms = [[], []]
    with start_server(run) as (address, _):
        client = RemoteEngine(address, None, 5)
        calls = (lambda: policy.predict(add_batch_axis(history)), lambda: client.send_request(request))
        for _ in range(10):
            for call, call_durations in zip(calls, durations_ms, strict=True):
                for _ in range(100):
                    start_time = time.perf_counter()
                    call()
                    call_durations.append(1000 * (time.perf_counter() - start_time))
    local_ms, remote_ms = np.median(durations_ms, 1)
    return f"adds {remote_ms - local_ms:.2f} ms at p50 to the {local_ms:.2f} ms of `predict`"


def run_overhead_test():
    summary = f"A round trip {measure_overhead(args.run)}"
    return f"{summary}. With images it {measure_overhead(args.image_run)}" if args.image_run else summary


def run_soak_test():
    """Sixteen clients compare every reply with a local prediction, while another client sends invalid messages."""
    policy = deftly.load(args.run)
    reference_policy = guard_policy(policy, True, {}, realtime=False)

    def run_client(seed):
        rng = np.random.default_rng(seed)
        client = RemoteEngine(address, None, 30)
        noise_shape = policy.spec.noise_shape(1)
        cases = [(sample_history(policy, rng), rng.standard_normal(noise_shape, np.float32)) for _ in range(50)]
        for history, noise in cases:
            # Without this key, the server limits a reply against its previous one, which depends on the request order.
            history["previous_action"] = reference_policy.predict(add_batch_axis(history), noise)[0, 0]
        expected = [reference_policy.predict(add_batch_axis(history), noise)[0] for history, noise in cases]
        reply_count = 0
        while time.monotonic() < deadline:
            history, noise = cases[reply_count % 50]
            actions = client.send_request(history | {"noise": noise[0]})["actions"]
            np.testing.assert_allclose(actions, expected[reply_count % 50], atol=1e-3)
            reply_count += 1
            time.sleep(0.1)
        return reply_count

    with start_server(args.run) as (address, pid), ThreadPoolExecutor(16) as pool:
        deadline = time.monotonic() + 60 * args.minutes
        reply_counts = pool.map(run_client, range(16))
        memory_mb = []
        while time.monotonic() < deadline:
            for message in (b"\xc1", "text", bytes(20 * 2**20), None):
                with suppress(ConnectionClosed), connect(address, proxy=None) as connection:
                    if message is None:
                        connection.socket.shutdown(socket.SHUT_RDWR)
                    else:
                        connection.send(message)
            time.sleep(5)
            memory_mb.append(int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1000)
        quarter_medians = ", ".join(f"{np.median(quarter):.1f}" for quarter in np.array_split(memory_mb, 4))
        return (
            f"Sixteen clients for {args.minutes:g} minutes got {sum(reply_counts):,} replies, each correct for its "
            f"request, alongside {4 * len(memory_mb)} malformed, oversized or dropped connections. "
            f"Memory in each quarter: {quarter_medians} MB"
        )


def run_openpi_test():
    from openpi_client.action_chunk_broker import ActionChunkBroker
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    history_length = deftly.load(args.run).spec.n_obs
    env = find_task("pusht").make_env()
    success_count = 0
    with start_server(args.run) as (address, _):
        client = WebsocketClientPolicy("127.0.0.1", int(address.rpartition(":")[2]))
        broker = ActionChunkBroker(client, client.get_server_metadata()["action_horizon"])
        for seed in get_episode_seeds("evaluate", 0, 50):
            broker.reset()
            states = deque([env.reset(seed=seed)[0]["state"]] * history_length, history_length)
            done = False
            while not done:
                action = broker.infer({"state": np.stack(states)})["actions"]
                observation, _, terminated, truncated, info = env.step(action)
                states.append(observation["state"])
                done = terminated or truncated
            success_count += info["success"]
    version = metadata.version("openpi-client")
    return f"`openpi-client` {version} succeeds in {format_rate(success_count, 50)} of 50 episodes"


tests = {"overhead": run_overhead_test, "soak": run_soak_test, "openpi": run_openpi_test}
rows = [(f"`{part}`", tests[part]()) for part in args.parts]
write_table("server", ["Part", "Result"], rows, save=args.parts == PARTS)
