"""Says beforehand how much memory training will take."""
