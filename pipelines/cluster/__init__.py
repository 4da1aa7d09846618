"""Ray, placement and memory estimates."""
