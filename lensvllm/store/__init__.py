"""The zarr format: schema, writer and reader. docs/format.md describes it."""
