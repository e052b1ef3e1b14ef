"""From rows of text or messages to batches of tokens."""
