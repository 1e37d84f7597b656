"""What an optimizer remembers: where it is kept, how it is converted, and how it is saved."""
