"""What computing and communicating cost, in whole nanoseconds and bytes."""
