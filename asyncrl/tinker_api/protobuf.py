"""The SDK's protobuf requests and responses, using the schema that it ships."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tinker.proto import tinker_public_pb2 as schema

from asyncrl.engines import Sample
from asyncrl.errors import ConfigError, require
from asyncrl.tinker_api import losses
from asyncrl.tinker_api.base_model import BaseModelInfo
from asyncrl.tinker_api.forward_backward import Example, ForwardBackward
from asyncrl.types import Array
from asyncrl.utils.json_depth import MAX_DEPTH

_DTYPES: dict[int, Any] = {schema.DTYPE_FLOAT32: np.dtype("<f4"), schema.DTYPE_INT64: np.dtype("<i8")}
_STOP_REASONS = {"stop": schema.STOP_REASON_STOP, "length": schema.STOP_REASON_LENGTH}


def parse_pass(body: bytes) -> Any:
    try:
        return schema.ForwardBackwardRequest.FromString(body)
    except DecodeError:
        expected = f"a ForwardBackwardRequest in protobuf, nested at most {MAX_DEPTH} levels deep"
        raise ConfigError(f"the body is not {expected}; upgrade the SDK") from None


def read_pass(message: Any, base: BaseModelInfo) -> ForwardBackward:
    """Validates the whole request first, so that a refused call adds nothing to the gradient."""
    config = dict(message.loss_fn_config)
    config |= {name: np.nan for name, each in message.loss_fn_config_v2.items() if each.HasField("text")}
    loss, inputs = losses.find(message.loss_fn, config)
    require(message.data, "there are no data")
    require(not message.head_losses, "losses on further heads are not supported")
    data = enumerate(message.data)
    examples = [_example(datum, f"datum {number}", message.loss_fn, inputs, base) for number, datum in data]
    return ForwardBackward(examples, loss, backward=not message.forward_only)


def pass_output(loss: float, logprobs: Array, starts: Array) -> bytes:
    output = schema.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord", metrics={"loss:sum": loss})
    field = output.loss_fn_outputs.add(num_datums=len(starts) - 1).fields["logprobs"]
    field.dtype, field.data = schema.DTYPE_FLOAT32, logprobs.astype("<f4").tobytes()
    field.offsets = (4 * starts).astype("<i8").tobytes()  # in bytes
    return bytes(output.SerializeToString())


def sample_output(samples: Sequence[Sample], prompt_logprobs: Array | None) -> bytes:
    output = schema.SampleResponse()
    for sample in samples:
        output.sequences.add(
            stop_reason=_STOP_REASONS[sample.finish],
            tokens=np.array(sample.tokens, "<i4").tobytes(),
            logprobs=np.array(sample.logprobs, "<f4").tobytes(),
        )
    if prompt_logprobs is not None:
        output.prompt_logprobs = prompt_logprobs.astype("<f4").tobytes()
    return bytes(output.SerializeToString())


def _example(datum: Any, what: str, loss: str, inputs: Sequence[str], base: BaseModelInfo) -> Example:
    text = all(chunk.HasField("encoded_text") for chunk in datum.model_input)
    require(text, f"{what} holds an image or audio; only text is supported")
    pieces = (chunk.encoded_text.tokens for chunk in datum.model_input)
    tokens = base.tokens(_array(b"".join(pieces), np.dtype("<i4"), what), what)

    wanted, given = ["target_tokens", *inputs], datum.loss_fn_inputs
    found = ", ".join(sorted(given)) or "none"
    require({*given} == {*wanted}, f"{loss} takes the inputs {', '.join(wanted)}, but {what} has {found}")
    targets, *others = (_column(given[name], f"{what}'s {name}", len(tokens)) for name in wanted)
    require(targets.dtype.kind == "i", f"{what}'s target_tokens must be integers")
    columns = {name: each.astype(np.float32) for name, each in zip(inputs, others, strict=True)}
    return Example(tokens, base.tokens(targets, f"{what}'s target_tokens"), columns)


def _column(tensor: Any, what: str, length: int) -> Array:
    flat = len(tensor.shape) <= 1 and not tensor.HasField("sparse_csr")
    require(flat, f"{what} has several values for a token; only one is supported")
    require(tensor.dtype in _DTYPES, f"{what} must be float32 or int64")
    values = _array(tensor.dense, _DTYPES[tensor.dtype], what)
    require(len(values) == length, f"{what} has {len(values)} values for {length} tokens")
    require(np.isfinite(values).all(), f"{what} holds a value that is not finite")
    return values


def _array(data: bytes, dtype: np.dtype[Any], what: str) -> Array:
    require(len(data) % dtype.itemsize == 0, f"{what} is truncated")
    return np.frombuffer(data, dtype)
