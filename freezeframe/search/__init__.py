"""Indexing a library of videos, searching it, and the page that does so."""
