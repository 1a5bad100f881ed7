"""Executors, which start a process for each job of a sweep."""
