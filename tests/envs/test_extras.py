"""The optional libraries stay optional."""

import subprocess
import sys

import pytest

from asyncrl import ConfigError, ToolUse
from asyncrl.envs import Mcp, OpenEnv, Verifiers
from asyncrl.pipelines import Flags


@pytest.mark.parametrize(
    ("extra", "module", "use"),
    [
        ("mcp", "mcp", lambda: ToolUse([Mcp("true")])),
        ("reasoning-gym", "reasoning_gym.factory", Flags(data=("reasoning-gym:gcd",)).sources),
        ("openenv", "openenv", lambda: OpenEnv("http://127.0.0.1", "guess")),
        ("verifiers", "verifiers.v1", lambda: Verifiers("sums")),
    ],
)
def test_a_missing_extra_is_named(extra, module, use, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setenv("PRIME_INFERENCE_URL", "unset:")
    for adapter in ("mcp_session", "reasoning_gym"):
        monkeypatch.delitem(sys.modules, f"asyncrl.envs.{adapter}", raising=False)
    with pytest.raises(ConfigError, match=rf'the {extra} extra is missing .*pip install "\.\[{extra}\]"'):
        use()


def test_none_is_imported_until_it_is_used():
    code = "import sys, asyncrl.envs, asyncrl.pipelines; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"mcp", "reasoning_gym", "openenv", "verifiers"} & set(modules.split()) == set()
