"""Commands that take a steering to other runtimes."""
