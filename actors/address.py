import sys


def node_address() -> str:
    """Where other actors reach this process."""
    ray = sys.modules.get("ray")  # it is slow to import, and every Ray actor already has
    return str(ray.util.get_node_ip_address()) if ray and ray.is_initialized() else "127.0.0.1"
