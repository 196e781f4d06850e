"""The wire protocol, against openpi's own client library, and the faults of a connection."""

import socket
import threading
from contextlib import closing, suppress

import numpy as np
import pytest
from openpi_client import image_tools, msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect
from websockets.sync.server import serve

from perception.config.rig import load_rig
from perception.errors import PerceptionError
from perception.policies.remote import client as client_module
from perception.policies.remote.client import PolicyClient
from perception.policies.remote.codec import decode_message, encode_message
from perception.policies.remote.config import ServerConfig, ServerError, parse_server_url
from perception.policies.remote.connection import ServerConnection
from perception.robots.franka import FR3
from perception.sim.camera_poses import place_cameras
from support.policy_server import make_observation, run_server, serve_function, turn_base_joint

# openpi's client calls `connect` outside a `with` statement.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:openpi_client")

CONTENT = {
    "image": np.arange(24, dtype=np.uint8).reshape(2, 4, 3)[:, ::2],
    "state": {"joints": np.linspace(0, 1, 7, dtype=">f4"), "is_open": np.True_},
    "empty": np.empty((0, 8)),
    "scalar": np.float32(0.5),
    "prompt": "öffne die Tür",
}


def serve_frames(handle_request):
    """A server that uses only openpi's codec, and sends empty metadata as openpi's does."""

    def handle_connection(connection):
        connection.send(msgpack_numpy.packb({}))
        for request in connection:
            handle_request(connection, msgpack_numpy.unpackb(request))

    return run_server(serve(handle_connection, "127.0.0.1", 0, max_size=None))


def open_client(url, rig=None):
    return closing(PolicyClient(ServerConfig(url), rig or load_rig(), is_warm=True))


def test_codec_writes_and_reads_same_bytes_as_openpi():
    assert encode_message(CONTENT) == msgpack_numpy.packb(CONTENT)
    np.testing.assert_equal(decode_message(msgpack_numpy.packb(CONTENT)), CONTENT)


@pytest.mark.parametrize(
    "fields",
    [
        {b"dtype": "|O", b"shape": [1]},
        {b"dtype": "<f8,O", b"shape": [1]},
        {b"dtype": "<f8", b"shape": [2**40]},
        {b"dtype": "<f8", b"shape": "wide"},
        {b"shape": [1]},
    ],
)
def test_decode_message_rejects_invalid_array(fields):
    data = msgpack_numpy.packb({"actions": {b"__ndarray__": True, b"data": bytes(8)} | fields})
    with pytest.raises(ValueError, match="invalid msgpack"):
        decode_message(data)


def test_openpi_client_runs_against_server():
    def infer(request):
        return {"actions": np.arange(3)[:, None] + request["state"]["joints"]}

    with serve_function(infer, {"fps": 15}) as url:
        policy = WebsocketClientPolicy("127.0.0.1", int(url.rpartition(":")[2]))
        assert policy.get_server_metadata() == {"fps": 15}
        reply = policy.infer(CONTENT)
        np.testing.assert_equal(reply["actions"], infer(CONTENT)["actions"])
        assert "infer_ms" in reply["server_timing"]
        with pytest.raises(RuntimeError, match="KeyError: 'state'"):
            policy.infer({})


def test_server_refuses_web_pages():
    with (
        serve_function(turn_base_joint) as url,
        pytest.raises(InvalidStatus, match="403"),
        connect(url, origin="http://localhost", proxy=None),
    ):
        pass


def test_droid_request_equals_that_of_openpi_example(monkeypatch):
    requests, rng = [], np.random.default_rng(0)
    colors = [rng.integers(256, size=x, dtype=np.uint8) for x in [(480, 640, 3), (427, 241, 3)]]

    def handle_request(connection, request):
        requests.append(request)
        connection.send(msgpack_numpy.packb(turn_base_joint(request)))

    with serve_frames(handle_request) as url:
        monkeypatch.setenv("ws_proxy", url.replace("ws", "http"))  # would fail, if it were used
        monkeypatch.delenv("no_proxy", raising=False)
        with open_client(url, place_cameras(load_rig(), "seen", 0, 2)) as client:
            client.request_chunk(make_observation(width=0.02, colors=colors), "fold the towel")
    expected = {
        "observation/exterior_image_1_left": image_tools.resize_with_pad(colors[0], 224, 224),
        "observation/wrist_image_left": image_tools.resize_with_pad(colors[1], 224, 224),
        "observation/joint_position": FR3.home,
        "observation/gripper_position": np.array([0.75]),
        "prompt": "fold the towel",
    }
    np.testing.assert_equal(requests, [expected])


@pytest.mark.parametrize(
    ("send_fault", "reason"),
    [
        (lambda x: None, "did not reply within 0.3 s"),
        (lambda x: x.socket.shutdown(socket.SHUT_RDWR), "connection to the policy server closed"),
        (lambda x: x.send("Traceback:\n  line 1\nKeyError: 'state'\n"), "error: \"KeyError: 's"),
        (lambda x: x.send(b"\xc1"), "sent invalid msgpack"),
        (lambda x: x.send(msgpack_numpy.packb([1])), "sent a list instead of a map"),
        (lambda x: x.send(msgpack_numpy.packb({"action": 1})), "no `actions`, only action"),
    ],
)
def test_client_reports_fault_and_reconnects(send_fault, reason, monkeypatch):
    def handle_request(connection, request):
        if request["prompt"] == "fail":
            send_fault(connection)
        else:
            connection.send(msgpack_numpy.packb(turn_base_joint(request)))

    with serve_frames(handle_request) as url, open_client(url) as client:
        with monkeypatch.context() as patch:
            if "reply within" in reason:
                patch.setattr(client_module, "REPLY_TIMEOUT", 0.3)
            with pytest.raises(ServerError, match=reason):
                client.request_chunk(make_observation(), "fail")
        assert len(client.request_chunk(make_observation(), "move").chunk.times) == 10


def test_request_times_out_when_server_stops_reading():
    is_finished = threading.Event()
    server = serve(
        lambda _: is_finished.wait(), "127.0.0.1", 0, max_size=None, max_queue=1, close_timeout=0
    )
    with run_server(server) as url, closing(ServerConnection(url)) as connection:
        for _ in range(3):  # fills the server's queue, so that the next `send` blocks
            connection._websocket.send(b"")
        with pytest.raises(ServerError, match="did not reply within"):
            connection.infer({"image": np.zeros(2**25, np.uint8)}, 0.3)
        is_finished.set()


def test_client_reports_unreachable_server():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with (
            open_client(f"ws://127.0.0.1:{reserved.getsockname()[1]}") as client,
            pytest.raises(PerceptionError, match=r"first request failed: .* is unreachable"),
        ):
            client.warm_up(make_observation(), "move")


@pytest.mark.parametrize("text", ["gpu:8000", "http://gpu", "ws://", "ws://gpu:x", "ws://a:b@gpu"])
def test_parse_server_url_rejects_invalid_url(text):
    with pytest.raises(PerceptionError, match=r"expected ws://HOST:PORT|credentials"):
        parse_server_url(text)


def test_redirect_to_another_server_is_not_followed():
    requests = []

    def redirect(connection, request):
        response = connection.respond(307, "")
        response.headers["Location"] = other_url
        return response

    with (
        serve_function(requests.append) as other_url,
        run_server(serve(None, "127.0.0.1", 0, process_request=redirect)) as url,
        open_client(url) as client,
        pytest.raises(ServerError, match=r"redirect|HTTP 307"),
    ):
        client.request_chunk(make_observation(), "move")
    assert not requests


def test_duplicate_reply_is_not_taken_for_next_reply():
    def reply_twice(connection, request):
        with suppress(ConnectionClosed):
            for _ in range(2):
                connection.send(msgpack_numpy.packb(turn_base_joint(request)))

    def request_chunks(client):
        for _ in range(20):  # the duplicate may still be in transit at the second request
            client.request_chunk(make_observation(), "move")

    with (
        serve_frames(reply_twice) as url,
        open_client(url) as client,
        pytest.raises(ServerError, match="without a request"),
    ):
        request_chunks(client)


def test_decode_message_rejects_integer_as_bytes_scalar():
    scalar = {b"__npgeneric__": True, b"dtype": "|S1", b"data": 1000}
    with pytest.raises(ValueError, match="a bytes scalar holds"):
        decode_message(msgpack_numpy.packb({"actions": scalar}))
