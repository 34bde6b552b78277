"""What can be told of a cell from its text and variables, without running any of it."""
