"""Scoring, and the tasks built on it."""
