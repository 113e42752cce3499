"""Finding a behaviour's whole circuit, edge by edge."""
