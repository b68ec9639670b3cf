"""`outrider batch`: answering a file of requests."""
