"""`Stepper`: all that lies between a loss and the optimizers. Start reading at `stepper.py`."""
