"""What turns a user's rule into an optimizer, and checks it. `fusedstep.rules` exports both."""
