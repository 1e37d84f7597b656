"""Makes an optimizer of a user's rule, and checks it."""
