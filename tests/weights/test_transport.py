import pytest

from asyncrl import ConfigError, Lora
from asyncrl.weights.transport import resolve_transport


def test_the_transport_follows_the_placement():
    assert [resolve_transport("auto", None, colocated=each) for each in (True, False)] == ["ipc", "tcp"]


@pytest.mark.parametrize(
    ("conditions", "cause"),
    [
        ({"lora": Lora()}, "an adapter travels through CPU memory"),
        ({"takes_turns": True}, "while they take turns"),
        ({"colocated": False}, "on one GPU"),
    ],
)
def test_only_ipc_has_conditions(conditions, cause):
    conditions = {"lora": None} | conditions
    with pytest.raises(ConfigError, match=cause):
        resolve_transport("ipc", **conditions)
    chosen = [resolve_transport(asked, **conditions) for asked in ("auto", "collective", "object_store")]
    assert chosen == ["tcp", "tcp", "object_store"]
