"""The small language that rules and formats are written in, and the programs that tracing them gives."""
