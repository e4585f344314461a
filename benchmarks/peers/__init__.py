"""Other steering libraries on the same job. Each runs in an environment of its own."""
