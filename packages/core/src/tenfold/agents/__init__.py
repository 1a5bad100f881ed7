"""Models that are not trained: judges, conversation partners and contestants."""
