"""Triton kernels. Import them only on a path that uses them, because Triton exists only for Linux."""
