"""Seeds that depend on what is sampled, and never on when or where."""

from hashlib import blake2b


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed: the most that every engine accepts."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
