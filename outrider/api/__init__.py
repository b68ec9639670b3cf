"""The HTTP and gRPC front ends, which validate and tokenise requests and write their responses."""
