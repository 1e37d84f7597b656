"""The five stages of a step, and the state that they keep. Start reading at `step.py`."""
