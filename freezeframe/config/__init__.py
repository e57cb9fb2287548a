"""A whole run's settings: recipes, overrides, and checks across sections."""
