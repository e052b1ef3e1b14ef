"""From users' files to fixed-shape, weighted batches."""
