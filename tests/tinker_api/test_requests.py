"""Malformed, oversized and deeply nested requests to the server."""

import gzip
import json

import pytest

from asyncrl.tinker_api import routes
from tests.helpers.tinker_server import (
    post,
    tinker,
)


def test_malformed_and_oversized_requests_are_refused(server):
    assert post(server, "forward_backward", b"\xff\xff")[0] == 400
    assert post(server, "asample", b"{")[0] == 400
    assert post(server, "asample", b"not gzip at all", **{"Content-Encoding": "gzip"})[0] == 400
    assert post(server, "telemetry", {}, Origin="http://localhost")[0] == 403
    assert post(server, "asample", b" " * (routes.MAX_BODY + 1))[0] == 413
    assert "expired" in post(server, "retrieve_future", {"request_id": "none"})[1]["error"]


def nested(depth):
    return '{"a":' * (depth % 2) + '{"a":[' * (depth // 2) + "0" + "]}" * (depth // 2) + "}" * (depth % 2)


@pytest.mark.parametrize("depth", [100, 900, 100_000])
def test_deeply_nested_requests_are_refused_on_every_route(server, depth):
    body = f'{{"user_metadata": {nested(depth)}}}'.encode()
    reading = """session_heartbeat create_model load_weights get_info optim_step save_weights asample
    save_weights_for_sampler save_weights_external create_sampling_session retrieve_future weights_info"""
    refusal = 400, {"detail": f"the request is nested {depth + 1} levels deep, and the limit is 100"}
    for route in reading.split():
        assert post(server, route, body) == refusal
        assert post(server, route, gzip.compress(body), **{"Content-Encoding": "gzip"}) == refusal
    for route in "create_session", "telemetry", "client/config":  # these ignore their bodies
        assert post(server, route, body)[0] == 200
    groups = b"\xa3\x06" * (depth + 1) + b"\xa4\x06" * (depth + 1)  # in protobuf's unknown field 100
    for each in body, groups:
        status, answer = post(server, "forward_backward", each)
        assert status == 400
        assert "at most 100 levels" in answer["detail"]


def test_metadata_as_deep_as_the_limit_is_stored_and_read(server):
    session = post(server, "create_session", {})[1]
    metadata = json.loads(nested(99)) | {"text": '\\"[' * 200}
    new = session | {"model_seq_id": 0, "lora_config": {"rank": 1}, "user_metadata": metadata}
    model = post(server, "retrieve_future", post(server, "create_model", new)[1])[1]
    post(server, "retrieve_future", post(server, "save_weights", model | {"seq_id": 1, "path": "deep"})[1])
    assert server.service.store.list(model["model_id"])[0].model_metadata == metadata
    rest = tinker.RestClient(base_url=server.url, api_key="tml-test")
    assert rest.get_training_run(model["model_id"]).result().user_metadata["text"] == metadata["text"]
    post(server, f"sessions/{session['session_id']}/finish", {})
