"""Measures the published cases, and rewrites the CPU figures of docs/performance.md."""
