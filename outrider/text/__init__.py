"""Text handling on which the coordinator and the workers must agree: tokens as bytes, and reasoning phases."""
