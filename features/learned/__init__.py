"""Features that come from fitted embeddings, neighbours and topics."""
