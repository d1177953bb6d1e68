"""The offline store of daily aggregates, and the stage that updates it."""
