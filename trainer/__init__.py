"""The machinery behind every mode. Imports point toward `core`; docs/code.md has the map."""
