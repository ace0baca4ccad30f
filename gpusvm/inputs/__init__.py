"""Users' arrays in and out: validation, array types, chunks and Dask."""
