"""How programs run: one folder for each value of `backend=`. Back ends know no algorithm and no format."""
