"""`calibrate`: from the logs of nccl-tests, and from measured steps, to a hardware file."""
