"""The environment that keeps torch and vLLM on this machine."""

import sys

_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": _INTERFACE,
    "NCCL_SOCKET_IFNAME": _INTERFACE,
    "VLLM_HOST_IP": "127.0.0.1",
}
