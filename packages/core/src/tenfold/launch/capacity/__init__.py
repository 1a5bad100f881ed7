"""The memory and disk space that a config needs, and the check that they exist."""
