"""Running episodes against an engine."""
