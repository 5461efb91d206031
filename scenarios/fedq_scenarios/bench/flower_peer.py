"""The same work under Flower. A script for a Python that has `flwr`; it imports nothing of fedq.

    flower_peer.py plain|secure SITES PARAMETERS ROUNDS

`plain` is Flower's fastest transport, gRPC on loopback, with no masks and no encryption.
`secure` is SecAgg+ with no transport at all: its computation alone.
"""

import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np


def make_client(seed: int, parameters: int) -> Any:
    from flwr.client import NumPyClient

    weights = [np.random.default_rng(seed).random(parameters, np.float32) - 0.5]
    # 1,000 samples is where SecAgg+'s default quantiser is most precise.
    return type("Idle", (NumPyClient,), {"fit": lambda *_: (weights, 1000, {})})().to_client()


def fed_avg(sites: int, parameters: int, on_round: Callable[..., None]) -> Any:
    from flwr.common import ndarrays_to_parameters
    from flwr.server.strategy import FedAvg

    return FedAvg(
        min_fit_clients=sites,
        min_available_clients=sites,
        fraction_evaluate=0,
        evaluate_fn=on_round,
        initial_parameters=ndarrays_to_parameters([np.zeros(parameters, np.float32)]),
    )


def run_plain(strategy: Any, config: Any, sites: int, parameters: int) -> None:
    from flwr.server import start_server

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, __file__, "client", str(port), str(parameters)]
    clients = [subprocess.Popen([*command, str(seed)]) for seed in range(sites)]
    try:
        start_server(server_address=f"127.0.0.1:{port}", config=config, strategy=strategy)
    finally:
        for client in clients:
            client.kill()
            client.wait()


def run_client(port: int, parameters: int, seed: int) -> None:
    from flwr.client import start_client

    for _ in range(600):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                break
        time.sleep(0.1)
    client = make_client(seed, parameters)
    start_client(server_address=f"127.0.0.1:{port}", client=client, insecure=True)


def run_secure(strategy: Any, config: Any, sites: int, parameters: int) -> None:
    from flwr.app import Context, RecordDict
    from flwr.client.mod import secaggplus_mod
    from flwr.clientapp import ClientApp
    from flwr.server import LegacyContext
    from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
    from flwr.supercore.task_identity import TaskIdentity

    def context(node: int) -> Any:
        return Context(1, node, {}, RecordDict(), {})

    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    contexts = {node: context(node) for node in range(2, sites + 2)}
    clients = {node: make_client(node, parameters) for node in contexts}
    app = ClientApp(client_fn=lambda context: clients[context.node_id], mods=[secaggplus_mod])
    grid = SimpleNamespace(
        run=SimpleNamespace(run_id=1),
        get_node_ids=lambda: list(contexts),
        send_and_receive=lambda messages, timeout=None: [
            app(deepcopy(message), contexts[message.metadata.dst_node_id]) for message in messages
        ],
    )
    workflow = DefaultWorkflow(SecAggPlusWorkflow(sites, sites // 2 + 1))
    workflow(grid, LegacyContext(context(1), config=config, strategy=strategy))


def main(mode: str, *numbers: str) -> None:
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    if mode == "client":
        return run_client(*map(int, numbers))
    from flwr.server import ServerConfig

    sites, parameters, rounds = map(int, numbers)
    warm_up = max(1, rounds // 5)  # As for fedq.
    ends_s: list[float] = []
    strategy = fed_avg(sites, parameters, lambda *_: ends_s.append(time.monotonic()))
    run = {"plain": run_plain, "secure": run_secure}[mode]
    run(strategy, ServerConfig(num_rounds=rounds), sites, parameters)
    seconds = (ends_s[-1] - ends_s[warm_up]) / (rounds - warm_up)
    peak_kib = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return print(json.dumps({"seconds": seconds, "server_peak_mb": round(peak_kib * 1024 / 1e6)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
