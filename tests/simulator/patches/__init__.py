"""What a CPU build of torch lacks on the Python side. The simulator's Python uses torch's private names only here."""
