"""What every other package depends on: errors, settings, files and logging."""
