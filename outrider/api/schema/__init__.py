"""The fields of a request. HTTP, gRPC and Python are checked by the same models, so they refuse the same things."""
