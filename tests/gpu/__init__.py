"""Tests of one GPU. Without one they run under Triton's interpreter. They need no download, Ray or xgrammar."""
