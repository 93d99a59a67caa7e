"""What Parquet and Arrow share: groups of rows, decoded once into the cache and read by column."""
