"""The Feast online store: packed daily aggregates, and the base features derived from them."""
