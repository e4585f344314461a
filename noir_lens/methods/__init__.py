"""The ways to find a steering from train examples."""
