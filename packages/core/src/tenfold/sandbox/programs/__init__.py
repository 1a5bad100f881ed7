"""Runs a program against its tests in the sandbox."""
