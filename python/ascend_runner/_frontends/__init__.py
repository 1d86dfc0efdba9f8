"""Models of other frameworks, as graphs."""
