"""Lets all of a vLLM engine's workers use one card."""

import os

from vllm.v1.worker.gpu_worker import Worker


class SharedCardWorker(Worker):
    def init_device(self):
        os.environ["NCCL_HOSTID"] = f"worker-{os.getpid()}"
        self.local_rank = 0
        super().init_device()
