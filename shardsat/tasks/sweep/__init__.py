"""`sweep`: which mesh? Every shape is planned, on local processes or on Dask, and finished points are kept."""
