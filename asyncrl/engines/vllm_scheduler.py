"""vLLM's usual scheduler, with less Python for each token. It runs in vLLM's engine core process."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct, structs
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import LogprobsLists

_MAX_WAIT_STEPS = 16
_ENOUGH_WAITING = 1 / 4  # of the running requests


def scheduler(*, vllm_config: Any, kv_cache_config: Any, **others: Any) -> Any:
    usual = copy.copy(vllm_config.scheduler_config)
    usual.scheduler_cls = None
    kind = type("Scheduler", (_SendsChunks, _BatchesPrefills, usual.get_scheduler_cls()), {})
    built = kind(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **others)
    specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
    if [type(spec) for spec in specs] == [FullAttentionSpec] and not vllm_config.kv_transfer_config:
        _skip_within_blocks(built.kv_cache_manager, specs[0].block_size)
    return built


def zeroing_scheduler(*, kv_cache_config: Any, **others: Any) -> Any:
    """Also makes vLLM zero a block of the KV cache before it reuses it, as it does for hybrid models.

    Its attention multiplies the unused end of a block by zero. So a NaN that a diverged adapter has left
    there would spoil the block's next request.
    """
    type(kv_cache_config).needs_kv_cache_zeroing = True  # a property, which no option sets
    return scheduler(kv_cache_config=kv_cache_config, **others)


class _Chunk(Struct):
    """A request's tokens that have not been sent yet."""

    size: int  # how many make a message
    last: Any = None  # vLLM's output for the last of them
    tokens: list[int] = []
    logprobs: list[float] = []
    experts: list[Any] = []

    def take(self) -> Any:
        tokens, logprobs, experts = self.tokens, self.logprobs, self.experts
        self.tokens, self.logprobs, self.experts = [], [], []
        columns = np.array(tokens, np.int32)[:, None], np.array(logprobs, np.float32)[:, None]
        return structs.replace(
            self.last,
            new_token_ids=tokens,
            new_logprobs=LogprobsLists(*columns, np.zeros(len(tokens), np.int32)) if logprobs else None,
            routed_experts=np.concatenate(experts) if experts else None,
        )


class _SendsChunks:
    """Sends a request's tokens `stream_interval` at a time.

    vLLM sends each token by itself, with three arrays for its logprob. That takes longer than the GPU does.
    """

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._chunks: dict[str, _Chunk] = {}
        self._salt: str | None = None

    def update_from_output(self: Any, scheduled: Any, computed: Any) -> dict[int, EngineCoreOutputs]:
        table, computed.logprobs = computed.logprobs, None
        sent = list(self._before_new_version(scheduled))
        by_client = super().update_from_output(scheduled, computed)  # type: ignore[misc]
        message = by_client.get(0) or EngineCoreOutputs()
        logprobs = table.logprobs[:, 0].tolist() if table else []
        starts = (table and table.cu_num_generated_tokens) or range(len(logprobs))
        for output in message.outputs:
            name, tokens = output.request_id, output.new_token_ids
            if is_first := name not in self._chunks:
                self._chunks[name] = _Chunk(self._chunk_size(name))
            chunk = self._chunks[name]
            chunk.last = output
            chunk.tokens += tokens
            if tokens and logprobs:
                start = starts[computed.req_id_to_index[name]]
                chunk.logprobs += logprobs[start : start + len(tokens)]
            if output.routed_experts is not None:
                chunk.experts.append(output.routed_experts.copy())
            if is_first or output.finish_reason is not None or len(chunk.tokens) >= chunk.size:
                sent.append(chunk.take())
        for name in scheduled.finished_req_ids:  # aborted ones too
            self._chunks.pop(name, None)
        message.outputs = sent
        return {0: message} if sent or message.finished_requests or message.scheduler_stats else {}

    def _chunk_size(self: Any, name: str) -> int:
        """Stop strings are looked for in the other process, which must then see each token at once."""
        if not (request := self.requests.get(name)) or request.sampling_params.stop:
            return 1
        return int(self.scheduler_config.stream_interval)

    def _before_new_version(self: Any, scheduled: Any) -> Iterator[Any]:
        """The engine takes all that follows a new version's first token to be from that version."""
        new = (self.requests.get(each.req_id) for each in scheduled.scheduled_new_reqs)
        if salts := {request.cache_salt for request in new if request} - {self._salt}:
            self._salt = salts.pop()
            yield from (chunk.take() for chunk in self._chunks.values() if chunk.tokens)


class _BatchesPrefills:
    """Starts new requests together, since a step with a prefill has no CUDA graph and is much slower."""

    _steps_waited = _MAX_WAIT_STEPS  # since the last prefill

    def schedule(self: Any, throttle_prefills: bool = False) -> Any:
        running = len(self.running)
        could_start = min(len(self.waiting), self.max_num_running_reqs - running)
        is_due = self._steps_waited >= _MAX_WAIT_STEPS or could_start >= _ENOUGH_WAITING * running
        is_under_way = self._steps_waited == 0 and any(each.is_prefill_chunk for each in self.running)
        self.prefill_capacity_bound = False  # or vLLM would not defer while requests are queued
        scheduled = super().schedule(throttle_prefills or not (is_due or is_under_way))  # type: ignore[misc]
        drafts = sum(map(len, scheduled.scheduled_spec_decode_tokens.values()))
        prefills = scheduled.total_num_scheduled_tokens - drafts > len(scheduled.num_scheduled_tokens)
        self._steps_waited = 0 if prefills else self._steps_waited + 1
        return scheduled


def _skip_within_blocks(manager: Any, block_size: int) -> None:
    """Inside a block, a decoded token needs no new block, and completes none for the prefix cache."""
    allocate, cache, nothing = manager.allocate_slots, manager.cache_blocks, manager.empty_kv_cache_blocks

    def allocate_slots(
        request: Any, tokens: int, *more: Any, num_lookahead_tokens: int = 0, **others: Any
    ) -> Any:
        is_decoding = tokens == 1 and not (more or num_lookahead_tokens or others)
        if is_decoding and request.num_computed_tokens % block_size:
            return nothing
        return allocate(request, tokens, *more, num_lookahead_tokens=num_lookahead_tokens, **others)

    def cache_blocks(request: Any, tokens: int) -> None:
        if not tokens % block_size:
            cache(request, tokens)

    manager.allocate_slots, manager.cache_blocks = allocate_slots, cache_blocks
