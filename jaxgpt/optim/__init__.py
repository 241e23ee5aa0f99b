"""Optimizers, the schedule and the pure training step."""
