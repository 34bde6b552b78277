"""matplotlib's figures, and the libraries that draw with it."""
