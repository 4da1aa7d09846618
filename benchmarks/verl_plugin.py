"""What verl's workers import: attention, the tail workload's agent loop, and the reward."""

import sys
from typing import Any

import torch
import varlen
from transformers import AttentionInterface, AttentionMaskInterface
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput
from workload import reward, tail_request, tail_reward

sys.modules["trl"] = None  # if verl finds TRL, it imports a class that TRL 1 does not have

_last: dict[str, Any] = {}


def _attend(_layer: Any, q: Any, k: Any, v: Any, _mask: Any, *, position_ids: Any, **options: Any) -> Any:
    if _last.get("positions") is not position_ids:  # finding the sequences waits for the GPU, so do it once
        positions = position_ids.flatten()
        starts = torch.nonzero(positions == 0).flatten()
        ends = torch.nn.functional.pad(starts, (0, 1), value=len(positions)).int()
        _last.update(positions=position_ids, ends=ends, longest=int(ends.diff().max()))
    q, k, v = (each[0].transpose(0, 1) for each in (q, k, v))
    sizes = _last["ends"], _last["ends"], _last["longest"], _last["longest"]
    return varlen.flash_attn_varlen_func(q, k, v, *sizes, options.get("scaling"))[None], None


AttentionInterface.register("torch_varlen", _attend)
AttentionMaskInterface.register("torch_varlen", lambda **_: None)


class TailLoop(AgentLoopBase):
    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        limit = self.rollout_config.response_length
        prompt, length = tail_request(row["extra_info"]["seed"], row["session_id"], limit)
        output = await self.server_manager.generate(
            request_id=f"{row['uid']}-{row['session_id']}",
            prompt_ids=prompt,
            sampling_params=sampling_params | {"max_tokens": length},
        )
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=output.token_ids,
            response_mask=[1] * len(output.token_ids),
            response_logprobs=output.log_probs,
            reward_score=tail_reward(output.token_ids),
            num_turns=2,
            metrics={},
            extra_fields=output.extra_fields
            | {"turn_scores": [], "tool_rewards": [], "reward_extra_info": {}},
        )


def compute_score(solution_str: str, extra_info: dict[str, Any], **_: Any) -> float:
    return reward(solution_str, extra_info)
