"""What a shell script would launch, worked out without running it."""
