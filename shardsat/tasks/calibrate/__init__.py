"""`calibrate`: from the logs of nccl-tests to a hardware file."""
