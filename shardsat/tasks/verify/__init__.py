"""`verify`: a plan's legality, price and numbers, checked afresh."""
