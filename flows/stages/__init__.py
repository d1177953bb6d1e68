"""Entry points and inputs of the DVC stages."""
