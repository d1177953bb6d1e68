"""Online experiments: the assignment of users to arms, and the analysis of the log."""
