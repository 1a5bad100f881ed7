"""The `tenfold` command."""
