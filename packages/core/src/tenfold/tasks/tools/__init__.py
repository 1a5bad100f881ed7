"""Tools that environments offer to a model, such as search."""
