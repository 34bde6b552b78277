"""The shape, rows and size of a value, whichever library it belongs to."""
