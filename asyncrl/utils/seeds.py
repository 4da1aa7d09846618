"""Derives seeds from what is sampled, so that they do not depend on timing or on the replica."""

from hashlib import blake2b


def derive_seed(*parts: int | str) -> int:
    """Returns a 63-bit seed, the widest that every engine accepts."""
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
