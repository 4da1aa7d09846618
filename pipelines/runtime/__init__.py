"""The driver, which starts, watches, replaces and stops the actors."""
