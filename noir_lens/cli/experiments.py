"""Commands for the experiments of the paper."""
