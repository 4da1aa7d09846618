"""Chooses the kind of engine, and checks that it is installed."""

import shutil
from importlib.util import find_spec

from msgspec import structs

from asyncrl.actors import Generator
from asyncrl.errors import require
from asyncrl.pipelines.cluster.split import TENSOR_PARALLEL, given_parallel


def has_gpu() -> bool:
    """Whether this machine has one. Asking torch would take seconds."""
    return bool(shutil.which("nvidia-smi"))


def engine_name(generator: Generator, *, gpu: bool) -> str:
    """The engine need not be installed: see `require_installed`."""
    if not isinstance(generator.engine, str):
        return "custom"
    engine = ("vllm" if gpu else "transformers") if generator.engine == "auto" else generator.engine
    parallel = given_parallel(generator) not in (None, 1)
    require(engine == "vllm" or not parallel, "only vLLM runs tensor-parallel; pass --engine vllm")
    return engine


def with_engine(generator: Generator, engine: str, parallel: int) -> Generator:
    """Returns the settings that an engine is built from. Only vLLM knows the option for its GPUs."""
    options = {
        name: value for name, value in generator.options.items() if (name, value) != (TENSOR_PARALLEL, 1)
    }
    options |= {TENSOR_PARALLEL: parallel} if parallel > 1 else {}
    kind = generator.engine if callable(generator.engine) else engine
    return structs.replace(generator, engine=kind, options=options)


def choose_engine(generator: Generator, *, gpu: bool) -> Generator:
    """For an engine that runs without a placement."""
    require_installed(engine := engine_name(generator, gpu=gpu))
    return with_engine(generator, engine, given_parallel(generator) or 1)


def require_installed(engine: object) -> None:
    if engine == "vllm":
        require_vllm()


def require_vllm() -> None:
    require(find_spec("vllm"), "vLLM is not installed; install asyncrl[vllm], or pass --engine transformers")
