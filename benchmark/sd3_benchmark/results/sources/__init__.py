"""Find results, ours and other people's, and read them into one form."""
