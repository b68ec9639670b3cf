"""The process around a worker: its gRPC service, memory, files and certificates."""
