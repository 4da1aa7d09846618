import sys


def node_address() -> str:
    """Where other actors reach this process. Unlike `remote.node_address`, it never imports Ray."""
    if "ray" not in sys.modules:  # it is slow to import
        return "127.0.0.1"
    from asyncrl.actors import remote

    return remote.node_address()
