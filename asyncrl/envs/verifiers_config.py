"""Builds a verifiers environment that runs locally. The library's own defaults are its maker's cloud."""

import os
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from asyncrl.envs.extras import needs_extra
from asyncrl.errors import ConfigError, one_line, require

_NO_ENDPOINT = "unset:"  # HTTP clients refuse it


def library() -> Any:
    # The default endpoint, also of a judge that a task makes in its own code, which no config shows.
    os.environ.setdefault("PRIME_INFERENCE_URL", _NO_ENDPOINT)
    with needs_extra("verifiers"):
        import verifiers.v1
    return verifiers.v1


def load_environment(taskset: str, given: Mapping[str, Any]) -> Any:
    vf = library()
    from verifiers.v1.utils.compile import validate_pairing

    try:
        values = {**given, "taskset": {**given.get("taskset", {}), "id": taskset}}
        usual = vf.resolve_env_config(deepcopy(values))  # it changes its argument
        roles = {name: each for name, each in usual if isinstance(each, vf.AgentConfig)}
        require(len(roles) == 1, f"{taskset} has the agents {', '.join(roles)}; only one can be trained")
        [(role, agent)] = roles.items()
        require(agent.client is None, f"{role}.client must not be set: the agent samples from the policy")

        named = given.get(role, {})
        harness, local = usual.agent_harnesses()[role], {}
        if "runtime" not in named and _is_hosted(agent.runtime):
            local["runtime"] = {"type": "subprocess"}
        if agent.harness is None and harness.id != taskset:  # the default is a shell
            local["harness"] = {"id": "null"}
        config = vf.resolve_env_config(deepcopy(values) | {role: deepcopy(named) | local})
        for place, part in _parts(config, ()):
            _require_local(".".join(place), part)

        runtime, harness = getattr(config, role).runtime, vf.load_harness(config.agent_harnesses()[role])
        unconfined = harness.EXECUTES_CODE and runtime.type == "subprocess" and "runtime" not in named
        advice = f"set {role}.runtime.type to docker, or to subprocess to allow that"
        risk = f"the harness {harness.config.id} runs the model's code on this machine"
        require(not unconfined, f"{risk}; {advice}")
        env = vf.load_environment(config)
        validate_pairing(harness, env.taskset.task_type(), runtime)
        return env
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"verifiers cannot load {taskset}: {one_line(error)}") from error


def _require_local(place: str, part: Any) -> None:
    if _is_hosted(part):
        raise ConfigError(f"{place} is the hosted runtime {part.type}; choose subprocess or a container")
    if isinstance(part, library().BaseClientConfig):
        default = part.base_url == _NO_ENDPOINT or "pinference.ai" in part.base_url
        require(not default, f"{place} would call verifiers' hosted models; give it a base_url of your own")


def _is_hosted(part: Any) -> bool:
    from verifiers.v1.runtimes import E2BConfig, ModalConfig, PrimeConfig

    return isinstance(part, PrimeConfig | ModalConfig | E2BConfig)


def _parts(value: Any, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields everything in a config, at any depth, with its path."""
    yield place, value
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, dict | library().BaseConfig):
        for name, inner in dict(value).items():
            yield from _parts(inner, (*place, str(name)))
