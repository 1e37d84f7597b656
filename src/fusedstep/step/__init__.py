"""A step: `plan` checks and records it once, `replay` runs it, and `report` reads its result."""
