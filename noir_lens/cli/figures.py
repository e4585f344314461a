"""Commands that draw saved results."""
