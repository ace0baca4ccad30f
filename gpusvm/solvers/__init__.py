"""The mathematics, written once over the array API and the backend primitives."""
