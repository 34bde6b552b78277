"""The records that the parts of a rehearsal pass to each other, and its clock."""
