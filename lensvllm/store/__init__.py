"""The zarr format: schema, writer and reader. docs/reference/format.md describes it."""
