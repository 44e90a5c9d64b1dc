"""A `Client` never shows the password or the token in its server's address."""

from types import SimpleNamespace

import pytest

import vlatune
from vlatune.control.setting import Setting
from vlatune.wire import openpi

pytestmark = pytest.mark.unit

ADDRESS = "ws://me:hunter2@127.0.0.1:8000/?token=hunter2"


@pytest.fixture
def metadata(monkeypatch):
    """Replace the client's websocket with a fake one, and return the metadata that it gives."""
    metadata = {}

    def lose_connection(*_):
        raise vlatune.RunError("The connection failed.")

    connection = SimpleNamespace(metadata=metadata, ask=lose_connection, close=lambda: None)
    monkeypatch.setattr("vlatune.client.Websocket", lambda *_: connection)
    return metadata


def test_a_server_of_another_protocol_is_named_without_secrets(metadata):
    with pytest.raises(vlatune.InputError, match=r"127\.0\.0\.1:8000.* is not a server") as caught:
        vlatune.Client(ADDRESS)
    assert "hunter2" not in str(caught.value)


def test_a_server_that_changed_is_named_without_secrets(metadata):
    server_info = {
        "version": openpi.VERSION,
        "spec": openpi.write_spec(vlatune.PolicySpec(horizon=4, action_dim=2, s=2, N=1)),
        "setting": Setting(s=2, N=1).stored(),
        "checkpoint": "first",
        "is_pinned": False,
        "latency_ms": 1,
    }
    metadata[openpi.EXTENSION_KEY] = server_info
    with vlatune.Client(ADDRESS, timeout_s=60) as client:
        with pytest.raises(vlatune.RunError, match=r"connection failed\. Stop the robot"):
            client.step(vlatune.Observation([[0.0]]))
        metadata[openpi.EXTENSION_KEY] = server_info | {"checkpoint": "second"}
        with pytest.raises(vlatune.RunError, match=r"8000.* now serves something else") as caught:
            client.reset()
    assert "hunter2" not in str(caught.value)
