"""Makes vLLM zero a block of the KV cache before it reuses it, as it does for hybrid models.

Its attention multiplies the unused end of a block by zero. So a NaN that a diverged adapter has left there
would spoil the block's next request.
"""

import copy
from typing import Any

from asyncrl.engines import EngineSettings


def is_wanted(settings: EngineSettings) -> bool:
    """A pipeline's requests all diverge together, so on a GPU it is spared the cost."""
    return bool(settings.slots) or not settings.gpu


def scheduler(*, vllm_config: Any, kv_cache_config: Any, **others: Any) -> Any:
    """Builds vLLM's usual scheduler, in its own process. It then lists the blocks for the workers to zero."""
    type(kv_cache_config).needs_kv_cache_zeroing = True  # a property, which no option sets
    usual = copy.copy(vllm_config.scheduler_config)
    usual.scheduler_cls = None
    return usual.get_scheduler_cls()(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **others)
