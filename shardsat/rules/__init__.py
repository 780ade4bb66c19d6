"""The ops, and the factor notation in which each states how it may be sharded."""
