"""What `asyncrl probe` makes of its groups: their statistics, a diagnosis, and the text. It has no I/O."""
