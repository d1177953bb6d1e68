"""Training of the REINFORCE policy."""
