"""The maths: nodes, edits, attention, the forward pass and circuits."""
