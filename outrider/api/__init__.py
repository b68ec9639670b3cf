"""The HTTP and gRPC front ends: requests in, text out."""
