"""The pydantic models of a request. HTTP, gRPC and Python share them, so all three refuse the same input."""
