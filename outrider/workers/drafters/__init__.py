"""The draft methods, each a subclass of `interface.Drafter`. `workers/assembly.py` chooses among them."""
