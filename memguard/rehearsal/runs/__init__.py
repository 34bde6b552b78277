"""One rehearsal from start to finish: where it runs, on which sample sizes, line by line."""
