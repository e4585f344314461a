"""Commands for architecture fingerprints."""
