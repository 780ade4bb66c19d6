"""`advise`: the single changes to a running job that would help most."""
