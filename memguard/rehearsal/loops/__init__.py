"""Work that is repeated, in a loop or by a function for each item, extended from its start."""
