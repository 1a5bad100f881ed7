"""Worker processes and groups of them, on Ray or in the driver."""
