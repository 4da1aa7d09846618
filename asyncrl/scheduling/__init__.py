"""The buffer's and the broadcaster's decisions, as plain classes with no I/O, clock or Ray."""
