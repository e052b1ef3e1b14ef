"""One function for each hot operation. Each has a portable reference; the `Target` chooses
whether a faster form, from `cpu` or `gpu`, runs instead.
"""
