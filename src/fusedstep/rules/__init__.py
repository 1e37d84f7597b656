"""One file an algorithm: its rule, and the class that reads the rule's options from a parameter group."""
