"""How numbers are loaded and stored. Like rules, formats are traced, so each serves every back end."""
