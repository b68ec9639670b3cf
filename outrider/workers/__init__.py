"""The target worker, the draft worker and their gRPC services. None of this needs Ray."""
