"""A simulated food-delivery marketplace with known true probabilities. It shares no code with the models."""
