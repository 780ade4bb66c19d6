"""Plans and searches, shown to a person."""
