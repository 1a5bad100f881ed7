"""Errors, seeds, files, redaction, timeouts and statistics."""
