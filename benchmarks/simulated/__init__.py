"""The real server and worker processes on a simulated GPU, to show how long the host keeps a device waiting."""
