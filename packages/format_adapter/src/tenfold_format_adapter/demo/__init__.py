"""Generated tasks and other code that only the laptop and smoke scales use."""
