"""Tasks: their problems, their environments and their graders."""
