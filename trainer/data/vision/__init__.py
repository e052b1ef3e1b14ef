"""From rows of images to batches."""
