"""One module a suite. Each has a `TITLE`, and `cases(setup)`, which yields its cases and allocates nothing."""
