"""Someone else's broker: passwords, a public authority, small packets, WebSockets."""

import contextlib
import socket
import ssl
import subprocess
import threading
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from fedq.errors import FedqError
from fedq_broker.local import free_port


@contextlib.contextmanager
def websocket_front(port, behind, tls_folder):
    """What a web server on 443 does for a broker."""

    def relay(websocket):
        def downward():
            with contextlib.suppress(OSError, ConnectionClosed):
                while received := upstream.recv(1 << 16):
                    websocket.send(received)
            websocket.close()

        with socket.create_connection(("127.0.0.1", behind)) as upstream:
            threading.Thread(target=downward, daemon=True).start()
            with contextlib.suppress(OSError, ConnectionClosed):
                for message in websocket:
                    upstream.sendall(message)

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(tls_folder / "certificate.pem", tls_folder / "private/tls.key")
    with serve(relay, "127.0.0.1", port, ssl=tls, subprotocols=["mqtt"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield


def set_password(folder, password):
    (path := Path(folder, "private/password")).touch(0o600)
    path.write_text(password + "\n")


def test_a_job_runs_with_passwords_over_websockets(deployment, mosquitto, program, monkeypatch):
    # A second federation's authority stands for a public one.
    deployment.fedq("init", "public", "--broker", deployment.url)
    monkeypatch.setenv("SSL_CERT_FILE", str(Path("public/broker/ca.pem").absolute()))
    deployment.url, behind = f"wss://127.0.0.1:{deployment.port}/mqtt", free_port()
    deployment.provision("a", "b", "c", options=["--login", "password", "--chunk-kib", "100"])
    assert not Path("fed/broker/mosquitto.conf").exists()
    with pytest.raises(FedqError, match="needs a password"):
        deployment.fedq("check", "a")

    Path("users").touch(0o600)
    for name, folder in {"a": "a", "b": "b", "c": "c", "aggregator": "fed"}.items():
        subprocess.run([program("mosquitto_passwd"), "-b", "users", name, "s3cret"], check=True)
        set_password(folder, "s3cret")
        deployment.edit(next(Path(folder).glob("*.toml")), "# password_file", "password_file")
    Path("other.conf").write_text(
        "user root\npassword_file users\nacl_file fed/broker/acl\nmax_packet_size 128000\n"
        f"listener {behind} 127.0.0.1\n"
    )
    deployment.start_broker(mosquitto, "other.conf")

    with websocket_front(deployment.port, behind, Path("public/broker")):
        Path("a/private/password").write_text("s3cret", "utf-16")
        with pytest.raises(FedqError, match="not UTF-8"):
            deployment.fedq("check", "a")
        set_password("a", "wrong")
        with pytest.raises(FedqError, match="refused the login"):
            deployment.fedq("check", "a")
        set_password("a", "s3cret")
        services = [*deployment.start_sites("a", "b", "c").values(), deployment.start_job()]
        deployment.approve("a", "b", "c")
        services[-1].ends()
        for service in services:
            service.tether.kill()
    assert len(deployment.landed()) == 3
    assert not any("s3cret" in service.log for service in services)
