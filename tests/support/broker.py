"""Real brokers on loopback. Import a fixture into a test module or a conftest to use it."""

import pytest

from fedq_broker.local import KINDS, LocalBroker


@pytest.fixture
def broker():
    """Whichever broker `fedq run` would start: `.url`, `.port`, `.kill()`, `.start()`."""
    with LocalBroker() as running:
        yield running


@pytest.fixture(params=KINDS)
def each_broker(request):
    """Runs the test on Mosquitto and on the embedded broker."""
    if request.param == "mosquitto":
        request.getfixturevalue("mosquitto")
    with LocalBroker(request.param) as running:
        yield running
