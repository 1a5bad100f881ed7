"""Runs untrusted Python in isolation. The modules beside `client` run in a fork server, and import little."""
