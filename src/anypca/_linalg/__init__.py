"""Linear algebra on any backend. Vectors are rows, and leading axes are stacks of problems."""
