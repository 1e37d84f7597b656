"""torch's private names, old pickles, foreign checkpoints, and all that guesses what a user meant."""
