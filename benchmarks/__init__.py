"""Speed and accuracy on public data. See README.md in this folder."""
