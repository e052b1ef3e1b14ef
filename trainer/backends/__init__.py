"""Where arrays live and how steps are compiled: an SPMD mesh, or pmap."""
