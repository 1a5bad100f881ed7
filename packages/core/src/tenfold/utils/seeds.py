"""Derives a seed for each random choice, so that results depend on no saved RNG state and no execution order."""

import hashlib


def derive_seed(*parts: object) -> int:
    """Hash `parts` to a 63-bit integer, which is the same in every process and release."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def derive_fraction(*parts: object) -> float:
    """Hash `parts` to a uniformly distributed value in [0, 1), for splitting data by content."""
    return derive_seed(*parts) / 2**63
