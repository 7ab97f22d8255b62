"""How arguments and results travel between processes."""
