"""The `torch` back end, which takes any device and any layout: it runs programs as ordinary operations."""
