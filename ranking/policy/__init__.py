"""Inference with the trained REINFORCE policy, without torch."""
