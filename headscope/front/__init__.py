"""What users hold: a loaded model, and its runs."""
