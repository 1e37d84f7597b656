"""Everything that depends on there being several processes."""
