"""What every other package leans on: errors, settings, files and the console."""
