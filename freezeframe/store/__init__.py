"""Parquet shards under a manifest. Knows no models."""
