"""Checkpoints: finding, reading, converting and writing them."""
