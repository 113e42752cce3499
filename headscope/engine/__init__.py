"""Measuring edits: variants × examples → sums for each pair."""
