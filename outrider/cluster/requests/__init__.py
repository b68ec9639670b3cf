"""A request, its sequences, beams and output text."""
