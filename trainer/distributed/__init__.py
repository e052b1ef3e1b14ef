"""Several processes: finding each other, agreeing, and stopping together."""
