"""What a pool's workers take, and whether a function can be run in one."""
