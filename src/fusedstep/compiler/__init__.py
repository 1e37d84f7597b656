"""Traces arithmetic on symbolic values, and cuts it into programs that any back end can run."""
