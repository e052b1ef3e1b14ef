"""What every other package shares: errors, knobs, settings and contracts."""
