"""The decoder, and the published families that it can be."""
