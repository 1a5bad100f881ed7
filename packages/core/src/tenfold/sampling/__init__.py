"""One interface for getting replies from a model, with three back ends."""
