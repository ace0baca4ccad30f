"""Plain models and data, to and from files."""
