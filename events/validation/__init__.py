"""The validate stage: checks of a new day with Great Expectations."""
