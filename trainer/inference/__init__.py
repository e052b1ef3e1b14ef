"""Decoding: the device engine, the host scheduler and the text on top."""
