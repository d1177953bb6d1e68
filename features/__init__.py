"""Daily aggregates, window features, RFM, embeddings, topics and the Feast stores."""
