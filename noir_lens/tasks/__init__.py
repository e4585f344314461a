"""Examples, the ways to divide them, and the tokens that a model is given for each."""
