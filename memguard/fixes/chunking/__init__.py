"""A load and the steps after it as a loop over chunks."""
