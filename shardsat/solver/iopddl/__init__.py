"""Problems in the format of the IOPDDL contest: reading them, and putting them to the search."""
