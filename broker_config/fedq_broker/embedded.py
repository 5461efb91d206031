"""The broker for machines without Mosquitto: `python -m fedq_broker.embedded PORT`."""

import asyncio
import logging
import sys

from amqtt.broker import Broker


async def serve(port: int) -> None:
    # asyncio sets TCP_NODELAY on every connection by itself.
    settings = {
        "listeners": {"default": {"type": "tcp", "bind": f"127.0.0.1:{port}"}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }
    broker = Broker(settings)
    await broker.start()
    print("amqtt running", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.disable(logging.ERROR)  # It reports every client that drops out.
    asyncio.run(serve(int(sys.argv[1])))
