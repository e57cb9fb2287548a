"""`freezeframe embed`: plain vectors of a whole collection, as Parquet files."""
