"""A job: its folder, what it restores, and the results that it stores."""
