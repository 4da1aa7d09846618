"""The environment that keeps torch and vLLM on this machine."""

import sys

_NAME = "lo0" if sys.platform == "darwin" else "lo"  # of the loopback interface

LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": _NAME, "NCCL_SOCKET_IFNAME": _NAME, "VLLM_HOST_IP": "127.0.0.1"}
