"""What `fusedstep run` puts on the path of the Python that it starts."""
