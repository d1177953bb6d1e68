"""The ingest stage: fragments merged into day partitions and dated tables."""
