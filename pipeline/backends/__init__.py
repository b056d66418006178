"""The ways to run a stage's layers. `base.py` has the interfaces, and `registry.py` chooses among them."""
