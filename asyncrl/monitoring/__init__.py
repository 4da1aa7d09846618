"""Progress lines, the live view and loggers."""
